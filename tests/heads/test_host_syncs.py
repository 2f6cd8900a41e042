import torch
from torch.overrides import TorchFunctionMode

from tests.training import families, runs

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose", "masked_select", "unique"}
READS |= {"__bool__", "__int__", "__float__", "__index__"}


class HostReads(TorchFunctionMode):
    """Notes each call that would make the host wait for an accelerator."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        keys = args[1] if name in ("__getitem__", "__setitem__") else ()
        keys = keys if isinstance(keys, tuple) else (keys,)
        if name in READS or any(torch.is_tensor(key) and key.dtype == torch.bool for key in keys):
            self.events.append(name)
        return function(*args, **(kwargs or {}))


def test_a_micro_batch_reads_from_the_device_once_before_the_forward_pass(tmp_path):
    model, events = families.build("llama", lora=True), []
    trainer = runs.trainer(model, tmp_path)
    batch = trainer.data_collator(families.ROWS)
    trainer.compute_loss(model, batch)

    plain = families.Collator("llama")(families.ROWS)
    with HostReads(own := []):
        model(**plain)
    model.register_forward_pre_hook(lambda *_: events.append("forward"))
    with HostReads(events):
        trainer.compute_loss(model, batch).backward()
    assert events == ["tolist", "forward", *own]
