"""The coordinator's TLS certificates, and a site's key pair."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from eyelib.deployment.study import CA
from eyelib.errors import EyelibError
from eyelib.storage import make_private, write_bytes

CERTIFICATE, SERVER_KEY, SITE_KEY, PUBLIC_KEY = "server.crt", "server.key", "site.key", "site.pub"
LOOPBACK = "127.0.0.1"
VALID_FOR = timedelta(days=365)


def make_key_folder(folder: Path) -> None:
    """A new, private folder. Even hidden files are refused: it might be a git repository."""
    if folder.is_file() or any(folder.glob("*")):
        raise EyelibError(f"{folder} isn't empty. Name a new folder, so no key is replaced.")
    make_private(folder)


def write_certificates(folder: Path, host: str) -> None:
    """A new authority, and the one certificate that it will ever sign: its key isn't kept."""
    authority, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    names = x509.SubjectAlternativeName([_host_name(name) for name in {host, LOOPBACK}])
    signing = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    for file, key, extra in [(CA, authority, signing), (CERTIFICATE, server, names)]:
        certificate = (
            x509.CertificateBuilder()
            .issuer_name(x509.Name.from_rfc4514_string(f"CN=eyelib {CA}"))
            .subject_name(x509.Name.from_rfc4514_string(f"CN=eyelib {file}"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(datetime.now(UTC) - timedelta(days=1))  # clocks differ
            .not_valid_after(datetime.now(UTC) + VALID_FOR)
            .add_extension(x509.BasicConstraints(ca=file == CA, path_length=None), True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False
            )
            .add_extension(extra, False)
            .sign(authority, hashes.SHA384())
        )
        write_bytes(folder / file, certificate.public_bytes(Encoding.PEM))
    secret = server.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write_bytes(folder / SERVER_KEY, secret)


def check_certificate(folder: Path, host: str) -> None:
    """Refuse a certificate that has expired or isn't for `host`, before any site meets it."""
    certificate = x509.load_pem_x509_certificate((folder / CERTIFICATE).read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    if _host_name(host) not in names or certificate.not_valid_after_utc < datetime.now(UTC):
        raise EyelibError(
            f"{folder / CERTIFICATE} has expired, or isn't for {host}. Make a new folder with "
            f"`eyelib deploy init`, and send its {CA} to the sites."
        )


def write_key_pair(folder: Path) -> None:
    """A site's P-384 key pair in OpenSSH's format, which is how Flower identifies a SuperNode."""
    key = ec.generate_private_key(ec.SECP384R1())
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    write_bytes(folder / SITE_KEY, secret)
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    write_bytes(folder / PUBLIC_KEY, public + b"\n")


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
