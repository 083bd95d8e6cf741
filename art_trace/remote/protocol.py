"""A parcel as an HTTP request, and the answers that settle it."""

from __future__ import annotations

import hashlib
from urllib.parse import parse_qsl, urlencode

from art_trace.store.parcel import BadParcel, Parcel

ROUTE = "/journal"
"""Below `/v1`. The body is the parcel's lines, and the query is the rest of it."""

REFUSED_FOR_GOOD = 422
"""The status for `BadParcel`. After any other failure, the sender tries again."""

RECEIPT_HEADER = "x-art-receipt"


def to_query(parcel: Parcel) -> str:
    names = {"sender": parcel.sender, "writer": parcel.writer, "number": parcel.number}
    return urlencode(names | {"last": int(parcel.is_last)})


def from_request(query: str, lines: bytes) -> Parcel:
    try:
        fields = dict(parse_qsl(query, max_num_fields=16))
        sender, writer, number = fields["sender"], fields["writer"], int(fields["number"])
    except (KeyError, ValueError):
        raise BadParcel("The query must give the parcel's sender, writer and number.") from None
    return Parcel(sender, writer, number, lines, fields.get("last") == "1")


def receipt(lines: bytes) -> str:
    """Shows that the answer is a proxy's, to these very bytes: any server can say 200."""
    return hashlib.sha256(lines).hexdigest()
