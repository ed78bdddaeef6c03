"""Grid Engine: Son of Grid Engine, Univa's and Altair's, and the Open and Gridware Cluster Schedulers."""

from gpuce.targets.gridengine.scheduler import GridEngine

__all__ = ["GridEngine"]
