import os

import torch

import maskllm
from maskllm.config.common import ModelOptions
from maskllm.learning import import_deepspeed
from maskllm.model import loading


def test_loading_saving_and_deepspeed_leave_no_variable(tiny_llama, tokenizer, tmp_path, monkeypatch):
    names = {"DS_ACCELERATOR", "LOCAL_RANK", "HF_DEACTIVATE_ASYNC_LOAD"}
    for name in names:
        monkeypatch.delenv(name, raising=False)
    deepspeed = import_deepspeed(torch.device("cpu"))
    assert deepspeed.accelerator.real_accelerator.ds_accelerator.device_name() == "cpu"  # so it is settled
    model = loading.load_model(ModelOptions(model=str(tiny_llama)))
    maskllm.export(model, tokenizer, maskllm.prune(model, method="magnitude"), tmp_path / "out")
    assert not names & os.environ.keys()
