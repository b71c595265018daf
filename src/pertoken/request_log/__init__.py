"""Reads a user's requests from CSV or JSON: a request log, a trace, a batch file or prompts."""

from pertoken.request_log.summary import LogSummary, summarize

__all__ = ["LogSummary", "summarize"]
