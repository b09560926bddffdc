"""Launchers: thin layers on gcloud, Slurm and SkyPilot."""
