"""Apache Mesos. It has no queue, so gpuce is a framework that keeps the waiting jobs and answers offers."""
