import pytest
from transformers import LlamaConfig

import maskllm
from maskllm.io import compact
from maskllm.io.storage import Location
from maskllm.learning.record.recorder import Progress
from maskllm.pipeline import rounds
from maskllm.pipeline.needs import Needs
from support.cli import run_json
from support.models import save_tiny_model


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [{"update_weights": True}, {"format": "packed-fp8-dynamic"}, {"update_weights": True, "max_hours": 1}],
    ids=str,
)
def test_a_run_asks_for_little_more_disk_than_it_fills(text_file, tmp_path, monkeypatch, how):
    offer = Progress.offer
    model = save_tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=512)
    out, sizes, asked, delete = Location(tmp_path / "run"), [], [], Location.delete

    def measuring(place):  # the folder is at its fullest before something goes
        sizes.append(out.size() - (out / "tokens").size())
        delete(place)

    monkeypatch.setattr(compact, "FEWEST", 1 << 12)
    monkeypatch.setattr(Location, "delete", measuring)
    monkeypatch.setattr(Needs, "check_disk", lambda needs: asked.append(needs.out_bytes))
    monkeypatch.setattr(rounds, "is_good_enough", lambda inputs, _: inputs.run.config.steps > 6)
    monkeypatch.setattr(Progress, "offer", lambda own, _, *rest: offer(own, -own.step, *rest))  # steps gain
    options = {"seq_len": 32, "steps": 6, "checkpoint_every": 2, "calibration_samples": 2, "eval_windows": 2}
    report = maskllm.run(model=str(model), data=text_file, out=str(out), device="cpu", **options, **how)
    assert report.steps == (12 if "max_hours" in how else 6)
    assert 0.7 * asked[0] < max(sizes) < asked[0]  # it allows for the state that compresses least


def test_trained_weights_of_smollm2_1_7b_fit_35_gb(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152}
    LlamaConfig(**sizes, tie_word_embeddings=True, dtype="bfloat16").save_pretrained(tmp_path)
    assert 30e9 < run_json("plan", "--model", tmp_path, "--update-weights")["disk"] <= 35e9
