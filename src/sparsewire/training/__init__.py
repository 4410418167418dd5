"""Running a job: local workers, the training loop, checkpoints and reporting."""
