"""Renders a chat template, and finds reasoning and tool calls in a reply as it streams.

No model family has a parser of its own. A tool call is parsed in three steps:

1. `dialect.py` renders sample calls through the template. From that text, `calls.py` derives a
   `CallForm`: the markers around a call, and which style in `arguments/` its arguments have.
2. `round_trip.py` keeps the form only if other rendered calls parse back to themselves.
3. `prompt.py` puts the form and the request's tools into an `Expectation`. With that, `ReplyParser`
   in `reply.py` looks for a call's opening marker in the reply, and has the style read the rest.
"""
