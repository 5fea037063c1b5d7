"""Downloads from the Hugging Face hub."""

from etsuite.cases.case import Unavailable
from etsuite.models._packages import require

WEIGHTS = ["config.json", "model.safetensors"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def download(repository: str, files: list[str]) -> str:
    """The folder that holds these files of a model, from the local cache if the hub is out of reach."""
    hub = require("huggingface_hub")
    try:
        return hub.snapshot_download(repository, allow_patterns=files)
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        raise Unavailable(
            f"{repository} is not cached and huggingface.co is out of reach: "
            "run once with a network and without HF_HUB_OFFLINE, or point HF_HOME at a cache that holds it"
        ) from error
