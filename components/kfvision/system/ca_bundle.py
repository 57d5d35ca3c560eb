"""A private certificate authority, whose certificates come as text in KFVISION_CA_PEM, or in a folder."""

import atexit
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


def as_one_file(bundle: str | None) -> str | None:
    """boto3 and obstore take no folder. As for OpenSSL, its certificates are the files that are named by a hash."""
    if not bundle or not Path(bundle).is_dir():
        return bundle or None
    with tempfile.NamedTemporaryFile(prefix="kfvision-", suffix=".pem", delete=False) as joined:
        joined.writelines(one.read_bytes() + b"\n" for one in Path(bundle).glob("????????.[0-9]") if one.is_file())
    atexit.register(Path(joined.name).unlink, missing_ok=True)
    return joined.name
