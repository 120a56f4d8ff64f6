"""Restores a network of any kind from a model's state."""

from collections.abc import Sequence
from typing import Any

from foreknow.nn.base import Network
from foreknow.nn.image import ImageNetwork
from foreknow.nn.joint import JointNetwork
from foreknow.nn.manifest import NetworkManifest
from foreknow.nn.table import TableNetwork
from foreknow.nn.text import TextNetwork
from foreknow.serialization.state import ModelState


def restore_network(state: ModelState[Any], manifest: NetworkManifest, label_names: Sequence[str]) -> Network:
    """Rebuild a network, in evaluation mode and on the CPU.

    Args:
        state: A state to which `Network.store_weights` added the weights.
        manifest: The result of `Network.to_manifest`.
        label_names: The name of each output.
    """
    network: Network
    if manifest["kind"] == "table":
        network = TableNetwork.from_state(state, manifest, len(label_names))
    elif manifest["kind"] == "text":
        network = TextNetwork.from_state(state, manifest, len(label_names))
    elif manifest["kind"] == "image":
        network = ImageNetwork.from_state(state, manifest, label_names)
    else:
        network = JointNetwork.from_state(state, manifest, restore_network(state, manifest["primary"], label_names))
    return network.eval()
