"""The template engine, and what templates may call."""

from __future__ import annotations

import functools
from pathlib import Path

import jinja2

from art_trace.cli.output import as_text, count, one_line
from art_trace.ui import display
from art_trace.ui.address import link
from art_trace.ui.conversation import shared_length, tokens_of
from art_trace.ui.messages import tool_name

_FILTERS = (
    display.duration,
    display.moment,
    display.number,
    display.percent,
    display.scaled,
    display.scorer,
    display.sign,
    display.signed,
    display.sparkline,
    display.text,
    display.why_dropped,
    display.words,
    as_text,
    one_line,
    shared_length,
    tokens_of,
    tool_name,
)


@functools.cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {function.__name__: function for function in _FILTERS}
    environment.globals |= {"link": link, "count": count, "missing": display.MISSING}
    return environment
