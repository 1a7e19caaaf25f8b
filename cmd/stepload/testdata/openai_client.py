"""Talks to the server at the given URL with OpenAI's own client, and prints what it got."""

import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none", max_retries=0)
model = client.models.list().data[0].id
print(model)

*events, last = client.completions.create(
    model=model, prompt="one two three", max_tokens=5, stream=True, stream_options={"include_usage": True}
)
assert last.usage
text = "".join(event.choices[0].text for event in events)
print(
    f"completion {text!r}",
    events[-1].choices[0].finish_reason,
    last.usage.prompt_tokens,
    last.usage.completion_tokens,
)

with client.chat.completions.stream(
    model=model,
    messages=[{"role": "user", "content": "one two"}],
    max_completion_tokens=3,
    stream_options={"include_usage": True},
) as stream:
    chat = stream.until_done().current_completion_snapshot
assert chat.usage
choice = chat.choices[0]
print(
    f"chat {choice.message.content!r}",
    choice.finish_reason,
    chat.usage.prompt_tokens,
    chat.usage.completion_tokens,
)

whole = client.completions.create(model=model, prompt=[5, 6, 7], max_tokens=2).choices[0]
print(f"whole {whole.text!r}", whole.finish_reason)

refusals = []
for name, length in (model, 100), ("another", 1):
    try:
        client.completions.create(model=name, prompt="one", max_tokens=length)
    except openai.APIStatusError as error:
        refusals.append(type(error).__name__)
print(*refusals)
