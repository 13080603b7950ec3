"""Private: from the hub, GGUF and safetensors to a spec and named weights. Every format quirk ends here."""

from gemlet.checkpoint.config_spec import spec_from_config
from gemlet.checkpoint.opening import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint", "spec_from_config"]
