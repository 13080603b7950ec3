"""Private: from GGUF and safetensors to a spec and named weights, and back. Every format quirk ends here."""

from gemlet.formats.checkpoint import Checkpoint, open_checkpoint
from gemlet.formats.hf.config import spec_from_config

__all__ = ["Checkpoint", "open_checkpoint", "spec_from_config"]
