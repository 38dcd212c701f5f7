from maskllm.config.decision import DecisionOptions
from maskllm.evaluation.candidates import Candidate
from maskllm.evaluation.comparison import Comparison, ModelRow
from maskllm.inference.replies import Prompt, Reply, ToolCall

WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": {"required": ["city"]}}}]
CALLS = (ToolCall("weather", {"city": "Oslo"}),)


def test_each_figure_counts_the_prompts_that_it_applies_to_and_the_worst_reply_comes_first():
    dense, ours = ModelRow(Candidate("dense")), ModelRow(Candidate("ours"))
    comparison = Comparison(DecisionOptions(), dense)
    comparison.prompts = [
        Prompt("fine", answer="yes"),
        Prompt("json"),
        Prompt("tool", tools=WEATHER),
        Prompt("both"),
    ]
    yes, looping = Reply([1], "Yes.", True), Reply([1, 2] * 15, "la la", False)
    comparison.add_replies(
        dense, [yes, Reply([1] * 4, "[1]", True), Reply([1] * 5, "", True, CALLS), looping]
    )
    comparison.add_replies(ours, [yes, looping, Reply([2] * 9, "", True, CALLS), looping])
    assert ours.figures.values == {
        "loop_rate": 0.5,
        "stop_rate": 0.5,
        "reply_length": 17.5,
        "length_ratio": 70 / 40,
        "valid_json": 0,
        "valid_tool_calls": 1,
        "exact_match": 1,
        "same_answer": 0.75,
    }
    worst, next_worst, *_ = comparison.side_by_side(ours)
    assert (worst["prompt"], next_worst["prompt"]) == ("json", "both")
    assert worst["faults"] == ["loops", "does not stop", "no valid JSON", "not the dense answer"]
