"""A private certificate authority, whose certificates come as text in KFVISION_CA_PEM."""

import os
import tempfile
from pathlib import Path


def trust_private_ca() -> None:
    """Beside the public ones, for S3, MLflow and the hub, here and in child processes."""
    if private := os.environ.pop("KFVISION_CA_PEM", ""):
        import certifi

        with tempfile.NamedTemporaryFile("w", prefix="kfvision-", suffix=".pem", delete=False) as bundle:
            bundle.write(f"{Path(certifi.where()).read_text()}\n{private}\n")
        os.environ.update(dict.fromkeys(("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"), bundle.name))
