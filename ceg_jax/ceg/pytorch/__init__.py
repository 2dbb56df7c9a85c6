"""The release's checkpoints and the PyTorch twin. Nothing else imports torch."""

from importlib.util import find_spec

HOW_TO_INSTALL = 'Install it with: pip install "torch>=2.6" "transformers>=5,<6" (the extra called torch).'


def is_installed(*packages: str) -> bool:
    return all(find_spec(package) for package in packages)
