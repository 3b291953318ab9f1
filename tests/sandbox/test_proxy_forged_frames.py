"""The judge's end of the proxy, against a peer that sends malformed frames."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.sandbox.inside.judge.candidate_proxy import ConnectionBroken
from ratchet.sandbox.inside.protocol.channel import CALL_WITH_KEYWORDS, COPY_BACK, HEADER, RAISED, RESULT
from ratchet.sandbox.inside.protocol.codec import Codec, ObjectDescriptor
from tests.support.proxy_connections import connect_to_scripted_peer


def build_frame(kind, *values, target=0):
    body = b"".join(map(Codec().encode, values))
    return HEADER.pack(len(body), kind, target) + body


def encode_class_hierarchy(module, name):
    return Codec().encode([(1, module, name, [], {"methods": ()})])


FORGED_FRAMES = {
    "no data": (b"", "hung up"),
    "truncated": (build_frame(RESULT, "text")[:-1], "hung up"),
    "oversized": (HEADER.pack(2**32 - 1, RESULT, 0), "64 MB"),
    "too deep": (HEADER.pack(1001, RESULT, 0) + b"l\1\0\0\0" * 200 + b"N", "deep"),
    "two replies": (build_frame(RESULT, 1) * 2, "out of turn"),
    "no value": (build_frame(RESULT), "no reply"),
    "no exception": (build_frame(RAISED, 1, ""), "no reply"),
    "no such callback": (build_frame(CALL_WITH_KEYWORDS, (), target=5), "not given"),
    "unrequested changes": (build_frame(RESULT | COPY_BACK, 0, 1, []), "judge's arguments"),
    "no cause": (
        build_frame(
            RAISED,
            ObjectDescriptor(("error", encode_class_hierarchy("builtins", "KeyError"), 2, (), "", "text")),
            "",
        ),
        "cause is no exception",
    ),
    "exit": (
        build_frame(
            RAISED,
            ObjectDescriptor(("error", encode_class_hierarchy("builtins", "SystemExit"), 2, (), "")),
            "",
        ),
        "exception",
    ),
}


@pytest.mark.parametrize("name", FORGED_FRAMES)
def test_connection_fails_permanently_after_forged_frame(name):
    data, reason = FORGED_FRAMES[name]
    with connect_to_scripted_peer(data) as connection:
        for _ in range(2):
            with pytest.raises(ConnectionBroken, match=reason):
                connection.client.send_operation(0, "dir")
        assert reason in connection.broken


frame_values = st.recursive(
    st.sampled_from(
        [
            0,
            1,
            2,
            -1,
            None,
            True,
            "x",
            (),
            b"",
            encode_class_hierarchy("builtins", "int"),
            encode_class_hierarchy("m", "C"),
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(
            lambda name, rest: ObjectDescriptor((name, *rest)),
            st.sampled_from(["handle", "class", "error", "module", "yours", "same", "shared"]),
            st.lists(inner, max_size=4),
        )
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.sampled_from([RESULT, RAISED, CALL_WITH_KEYWORDS]), st.lists(frame_values, max_size=4))
def test_connection_returns_reply_or_fails_for_any_frame(kind, values):
    with connect_to_scripted_peer(
        build_frame(kind | COPY_BACK, ObjectDescriptor(("changes",)), *values, []), copy_back=True
    ) as connection:
        try:
            connection.client.send_operation(0, "dir", [1])
        except ConnectionBroken:
            assert connection.broken
        else:
            assert (kind, len(values), connection.broken) == (RESULT, 1, None)
