"""Kubernetes, through kubectl. An attempt is a Job of one pod, which runs the image with no shepherd."""

from gpuce.targets.kubernetes.scheduler import Kubernetes

__all__ = ["Kubernetes"]
