"""A server that solves the built-in tasks by rule, unless it is told to have a fault.

    engine.py HOST PORT NOTES [FAULT]

It needs only the standard library, so that it starts in no time.
"""

import json
import math
import os
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RULES = {
    r"(The secret number of the \w+ \w+ is) (\d+)\.[^$]*\1$": lambda _, number: number,
    r"Text: (.*)\nExact copy:$": str,
    r"(\d+) \+ (\d+) =$": lambda a, b: str(int(a) + int(b)),
    r"(\w+), (\d+), lives in (\w+)\.\nJSON:$": lambda name, age, city: json.dumps(
        {"name": name, "age": int(age), "city": city}
    ),
    r"weather in (\w+)\?(?:\nCall:)?$": lambda city: json.dumps(
        {"name": "get_weather", "arguments": {"city": city}}
    ),
    r"lucky number is (\d+)[^$]*lucky number\?$": str,
}


def solve(prompt):
    found = ((re.search(pattern, prompt), rule) for pattern, rule in RULES.items())
    return next((rule(*match.groups()) for match, rule in found if match), "OK")


def logprobs(fault, form):
    """Three tokens, at which `drift` diverges by 0.0226 nats: a rise in perplexity of 2.28%."""
    first = 0.7 if fault == "drift" else 0.6 if fault != "garbage" else 0.01
    top = {" a": math.log(first), " b": math.log(1 - first)}
    if form == "legacy":
        return {"tokens": [" a"] * 3, "token_logprobs": [top[" a"]] * 3, "top_logprobs": [top] * 3}
    listed = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
    return {"content": [{"token": " a", "logprob": top[" a"], "top_logprobs": listed}] * 3}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key, fault = os.environ.get("OPENAI_API_KEY"), self.server.fault
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.send_error(401)
        if not self.path.endswith("completions") or (fault == "base" and "messages" in body):
            return self.send_error(400)
        if body.get("stream"):
            return self.stream(body["max_tokens"])
        if fault == "dies":
            os._exit(3)
        if fault == "errors":
            return self.send_error(500)
        self.server.bodies.append(body)
        return self.reply("application/json", json.dumps({"choices": [self.choice(body, fault)]}))

    def choice(self, body, fault):
        prompt = body.get("prompt") or "\n".join(one["content"] for one in body["messages"])
        text = "!!!!" if fault == "garbage" else solve(prompt)
        choice = {"text": text} if "prompt" in body else {"message": {"content": text}}
        if "tools" in body and fault != "garbage":
            call = json.loads(text)
            call["arguments"] = json.dumps(call["arguments"])
            choice = {"message": {"content": None, "tool_calls": [{"function": call}]}}
        if body.get("logprobs") and fault != "no-logprobs":
            choice["logprobs"] = logprobs(fault, "legacy" if "prompt" in body else "content")
        return choice | {"index": 0}

    def stream(self, tokens):
        events = [{"choices": [{"text": " a"}]}] * (tokens - 1)
        usage = {"prompt_tokens": 16, "completion_tokens": tokens}
        events.append({"choices": [{"text": " a", "finish_reason": "length"}], "usage": usage})
        self.reply("text/event-stream", "".join(f"data: {json.dumps(e)}\n\n" for e in events))

    def reply(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *words):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, host="127.0.0.1", port=0, fault=None):
        super().__init__((host, port), Handler)
        self.fault, self.bodies = fault, []


if __name__ == "__main__":
    server = Server(sys.argv[1], int(sys.argv[2]), *sys.argv[4:5])
    with Path(sys.argv[3], "starts.jsonl").open("a") as notes:
        notes.write(json.dumps({"words": sys.argv[4:]}) + "\n")
    server.serve_forever()
