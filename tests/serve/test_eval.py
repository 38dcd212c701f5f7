from support.cli import run_json
from support.serving import KEY


def test_eval_gets_from_a_served_export_what_its_folder_gives(server, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLLM_API_KEY", KEY)
    (prompts := tmp_path / "prompts.txt").write_text("What is a list?\nName a class.\nWhy?\n")
    models = ("--model", f"{server.url}/v1", "--reference", plain, "--device", "cpu")
    found = run_json("eval", *models, "--prompts", prompts, "--reply-tokens", 4)
    replies = found["results"][0]["replies"]
    assert len({pair["reply"] for pair in replies}) == 3 and found["same_answer"] == 1
    assert (found["decision"]["outcome"], found["decision"]["failed_requests"]) == ("undecided", 0)
