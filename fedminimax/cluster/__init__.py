"""What torchrun, SLURM and the operating system tell a process. Importable without torch."""
