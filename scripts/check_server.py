"""Many clients at once against `mlxq serve`, with one request in five malformed.

Every request must be answered, each malformed one with a 4xx, and each good one with what it gets alone.
Clients that leave in between must not hold the others up.

    python scripts/check_server.py MODEL --clients 16 --requests 1000 [-- FLAGS OF SERVE]
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

Request = tuple[str, Any]
"""A route, and a body as JSON or as bytes."""

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]

MALFORMED: list[Request] = [
    *((TEXT, body) for body in (b"", b"{", b"\xff\xfe\xfd", b"[]", b"[" * 100_000, b'{"prompt": "\\ud83d"}')),
    *((TEXT, {"prompt": prompt}) for prompt in (None, 7, [], ["a", "b"], [1, 2], {"a": 1})),
    *(
        (CHAT, {"messages": messages})
        for messages in (
            *(None, [], "hi", ["hi"], [{"content": "hi"}], [{"role": "user", "content": 5}]),
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
            [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}],
        )
    ),
    *(
        (CHAT, {"messages": QUESTION, name: value})
        for name, values in {
            "max_tokens": (0, "4", 1.5, True),
            "temperature": (-1, "hot", float("nan"), float("inf"), 10**400),
            "top_k": (-2, 0.5),
            "xtc_threshold": (0.9,),
            "presence_penalty": (1e300,),
            "repetition_context_size": (2**70,),
            "logit_bias": ({"99999999": 5}, {"-1": 5}, {"a": 1}, {"1": None}, {"1": float("nan")}, [1]),
            "stop": (5, [5], [["a"]], ["a"] * 1000),
            "stream_options": ("usage",),
            "seed": (2**64, "1"),
            "n": (2,),
            "tools": ("all",),
            "tool_choice": ("required", {"type": "function"}),
            "response_format": ({"type": "json_schema"}, {"type": "xml"}),
            "top_logprobs": (21,),
            "no_such_field": (1,),
            "chat_template_kwargs": ([1], {"tokenize": False}),
            "adapters": ("some/adapter",),
            "draft_model": ("some/draft",),
        }.items()
        for value in values
    ),
    ("/v1/embeddings", {"input": "hi"}),
]


def good_requests(count: int) -> list[Request]:
    """Each has one right answer: it is greedy, or has a seed."""
    rng = random.Random(0)
    extras: list[dict[str, Any]] = [
        {},
        {"stream": True, "stream_options": {}},
        {"model": "another name", "top_k": 10**9, "stop": None},
        {"logit_bias": {"70": 4}, "stop": ["", "\n\n"]},
        {"repetition_penalty": 1.3, "frequency_penalty": 1},
        {"temperature": 0.8, "top_k": 1},
        {"temperature": 1, "top_k": 10**9, "seed": 5},
    ]
    requests: list[Request] = []
    for i in range(count):
        words = rng.choices(["Tell", "me", "about", "the", "sea", "and", "über", "42"], k=rng.randint(1, 12))
        body = {"max_tokens": rng.randint(1, 8), "temperature": 0, **extras[i % len(extras)]}
        if i % 3:
            system = [{"role": "system", "content": "Be brief."}] * (i % 2)
            messages = [*system, {"role": "user", "content": " ".join(words)}]
            requests.append((CHAT, body | {"messages": messages}))
        else:
            requests.append((TEXT, body | {"prompt": " ".join(words)}))
    return requests


def ask(url: str, request: Request) -> tuple[int, str]:
    """The status, and the reply's text or the error. Status 0 stands for no answer."""
    route, body = request
    try:
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
            connection.request("POST", route, body if isinstance(body, bytes) else json.dumps(body))
            response = connection.getresponse()
            text = response.read().decode()
    except (OSError, HTTPException) as error:
        return 0, repr(error)
    events = [line[6:] for line in text.splitlines() if line.startswith("data: {")] or [text]
    reply = ""
    for event in map(json.loads, events):
        if "error" in event:
            return response.status, event["error"]["message"]
        choice = event["choices"][0]
        reply += (
            choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
        )
    return response.status, reply


def leave(url: str, stream: bool) -> None:
    """Ask for a long reply, and go without it."""
    body = {"prompt": "Count: 1, 2,", "max_tokens": 10**6, "logit_bias": {"70": 100}, "stream": stream}
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
        connection.request("POST", TEXT, json.dumps(body))
        time.sleep(0.05)


def throughput(url: str, clients: int, tokens: int = 64) -> float:
    """Tokens a second, with two replies for each client. A bias keeps the replies from ending early."""
    body = {"max_tokens": tokens, "temperature": 0, "logit_bias": {"70": 100}}
    requests = [(TEXT, body | {"prompt": f"{i} ships sailed"}) for i in range(2 * clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        assert {status for status, _ in pool.map(lambda request: ask(url, request), requests)} == {200}
    return len(requests) * tokens / (time.perf_counter() - start)


def faults(url: str, clients: int, count: int, distinct: int = 100) -> list[str]:
    """What went wrong among `count` requests, which repeat `distinct` good ones. Some clients leave."""
    good = good_requests(distinct)
    alone = [ask(url, request) for request in good]
    plan = [
        (MALFORMED[i // 5 % len(MALFORMED)], None) if i % 5 == 0 else (good[j], alone[j])
        for i, j in enumerate(random.Random(1).choices(range(distinct), k=count))
    ]

    def send(i: int) -> tuple[int, str]:
        if i % 20 == 1:
            leave(url, stream=i % 40 == 1)
        return ask(url, plan[i][0])

    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(send, range(count)))
    return [
        f"{str(request)[:200]} got {answer}, not {expected or 'a 4xx'}"
        for (request, expected), answer in zip(plan, answers, strict=True)
        if not (answer == expected and answer[0] == 200 if expected else 400 <= answer[0] < 500)
    ]


@contextmanager
def serving(model: str, flags: Sequence[str]) -> Iterator[str]:
    """The URL of a new server on loopback."""
    command = [sys.executable, "-m", "mlxq", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (server.stdout and (line := server.stdout.readline())):
                sys.exit("The server did not start.")
            yield line.split()[-1]
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_intermixed_args()
    with serving(arguments.model, arguments.flags) as url:
        start = time.perf_counter()
        found = faults(url, arguments.clients, arguments.requests)
        seconds, rate = time.perf_counter() - start, throughput(url, 8)
    print(*found, sep="\n")
    print(f"{len(found)} faults in {arguments.requests} requests, in {seconds:.0f} s.")
    print(f"Eight clients together get {rate:.1f} tokens a second.")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
