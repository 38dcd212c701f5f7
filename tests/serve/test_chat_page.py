"""The chat page in a real browser. The page is the same on both engines."""

import shutil
from contextlib import contextmanager

import pytest

from maskllm.io.export_manifest import MANIFEST
from support.browser import open_page
from support.serving import KEY, NAME, POSITIONS, SMALL_CACHE, serving

CHAT = "/v1/chat/completions"
MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> The for statement"
on_vllm = pytest.mark.parametrize("engine", ["vllm"], indirect=True)
# Gives the page a reply whose events come when the test calls `say`, so that nothing depends on timing.
HELD_REPLY = """() => {
  window.fetch = () => new Promise(accept => window.accept = () => accept(new Response(new ReadableStream({
    start(stream) {
      const event = content => `data: ${JSON.stringify({choices: [{delta: {content}}]})}\\n\\n`;
      window.say = content => stream.enqueue(new TextEncoder().encode(event(content)));
    },
  }))));
}"""


@contextmanager
def chat_page(server):
    with open_page(server.url) as page:
        page.set_default_timeout(120_000)
        page.wait_for_selector("#status.error:has-text('API key')")
        page.fill("#key", KEY)
        page.fill("#tokens", "20")
        page.fill("#temperature", "0")
        page.wait_for_selector("#generate:has-text('Send')")
        yield page
        assert not page.errors
        assert all(url.startswith(server.url) for url in page.requested)


def send(page, text, status="tokens/s"):
    page.fill("#text", text)
    page.press("#text", "Enter")
    page.wait_for_selector(f"#status:has-text('{status}')")


def turns(page):
    return page.locator(".user:visible, .assistant:visible").all_text_contents()


@on_vllm
def test_it_chats_continues_and_colours_and_loses_no_turn(server):
    greedy = {"temperature": 0, "max_tokens": 20}
    continued = server.post("/v1/completions", prompt=MARKUP, **greedy)["choices"][0]["text"]
    scored, messages = server.post("/v1/perplexity", text=MARKUP), []
    for question in (MARKUP, "And then?"):
        messages.append({"role": "user", "content": question})
        messages.append(server.post(CHAT, messages=messages, **greedy)["choices"][0]["message"])
    expected = [message["content"] for message in messages]
    with chat_page(server) as page:
        assert NAME in page.text_content("#about")
        send(page, MARKUP, "Raise Tokens")
        page.fill("#text", MARKUP)
        page.click("#score")
        page.wait_for_selector(f"#status:has-text('over {scored['tokens']} tokens')")
        assert (page.text_content("#output"), turns(page)) == (MARKUP, expected[:2])
        colours = page.eval_on_selector_all(
            ".token", "all => all.map(t => getComputedStyle(t).backgroundColor)"
        )
        assert len(set(colours)) > 10
        page.uncheck("#chat")
        page.click("#generate")
        page.wait_for_selector("#status:has-text('20 tokens')")
        assert (page.text_content("#output"), turns(page)) == (MARKUP + continued, expected[:2])
        assert page.locator("span script, span img").count() == 0
        assert page.evaluate("window.ran") is None
        page.check("#chat")

        sent = len(page.requested)
        send(page, " ", "empty")
        for field, typed, good in (("Tokens", "1e", "20"), ("Temperature", "", "0"), ("Tokens", "2.5", "20")):
            page.fill(f"#{field.lower()}", "")
            page.locator(f"#{field.lower()}").press_sequentially(typed)
            send(page, "Kept", f"{field} must be")
            assert page.input_value("#text") == "Kept"
            page.fill(f"#{field.lower()}", good)
        assert len(page.requested) == sent

        send(page, "And then?")
        assert turns(page) == expected
        page.click("#clear")
        assert turns(page) == []


@on_vllm
def test_a_full_context_is_named_and_the_message_is_kept(server):
    overhead = server.post("/tokenize", messages=[{"role": "user", "content": "q"}])["count"]
    with chat_page(server) as page:
        send(page, "q" * (POSITIONS - overhead - 2), "context is full")
        send(page, "One more", "maximum context length")
        assert (page.input_value("#text"), len(turns(page))) == ("One more", 2)


@on_vllm
def test_a_streaming_reply_leaves_the_box_and_the_scroll_bar_to_the_reader(server):
    with chat_page(server) as page:
        page.fill("#text", "Hello")
        page.evaluate(HELD_REPLY)
        page.press("#text", "Enter")
        page.keyboard.type("Typed meanwhile")
        page.evaluate("accept()")

        def place_after(word):
            page.evaluate("text => say(text)", "\n" * 60 + word)
            page.wait_for_selector(f".assistant:has-text('{word}')", state="attached")
            return page.evaluate("scrollY")

        assert 0 < place_after("first") < place_after("second")
        page.evaluate("scrollTo(0, 300)")
        assert place_after("third") == 300
        assert page.input_value("#text") == "Typed meanwhile"


@pytest.mark.slow
@on_vllm
def test_with_no_template_and_no_key_it_continues_text_for_its_own_page_alone(server, plain, tmp_path):
    """This is also a second server on the machine, beside the shared one."""
    left_out = shutil.ignore_patterns("chat_template.*", MANIFEST)
    base = shutil.copytree(plain, tmp_path / "base", ignore=left_out)
    flags = ["--engine", "vllm", "--device", "cpu", "--vllm-args", SMALL_CACHE]
    with serving(base, *flags, env={"MASKLLM_API_KEY": ""}) as own, open_page(url := own.url) as page:
        cards = [one.http.get(f"/v1/models/{NAME}").json() for one in (server, own)]
        assert [(card["engine"], card["chat"]) for card in cards] == [("vllm", True), ("vllm", False)]
        (expected,) = own.post("/v1/completions", prompt="A list is", max_tokens=3, temperature=0)["choices"]
        page.wait_for_selector(f"#about:has-text('{NAME}')")
        assert not page.is_visible("#chat") and not page.is_visible("#key")
        for field, typed in (("#text", "A list is"), ("#tokens", "3"), ("#temperature", "0")):
            page.fill(field, typed)
        page.click("#generate")
        page.wait_for_selector("#status:has-text('tokens/s')")
        assert page.text_content("#output") == "A list is" + expected["text"]
        page.goto(url.replace("127.0.0.1", "localhost") + "/health")  # to the browser, another site
        with page.expect_response(f"{url}/tokenize") as answer:
            request = {"method": "POST", "mode": "no-cors", "body": '{"prompt": "a"}'}
            page.evaluate("([url, how]) => { fetch(url, how); }", [f"{url}/tokenize", request])
        assert answer.value.status == 403
