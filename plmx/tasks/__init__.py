"""What is learned. Each value of `task.kind` is a module here that defines `TASK`."""
