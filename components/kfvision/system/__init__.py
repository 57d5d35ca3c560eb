"""This machine and its surroundings: devices, cores, users' code and text, certificates, and the webhook."""
