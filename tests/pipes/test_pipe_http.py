"""Requests, with curl as the client."""

import gzip
import io
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pytest

from harness.certificates import Certificate
from harness.pipes import TOKEN, HttpPipe, lines
from harness.privacy import assert_hidden
from harness.system import eventually, free_port

ARROW = "Content-Type: application/vnd.apache.arrow.stream"


def as_arrow(table, **options):
    output = io.BytesIO()
    with pyarrow.ipc.new_stream(
        output, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)
    ) as stream:
        stream.write_table(table)
    return output.getvalue()


def test_each_kind_of_body_is_in_the_lake_when_it_is_answered(wd):
    pipe = HttpPipe(wd)
    pipe.start()
    requests = [
        (lines([{"id": 0}]),),
        (b'[{"id": 1}]', "Content-Type: application/json"),
        (b"ID\r\n2\r\n", "Content-Type: text/csv; charset=utf-8"),
        (as_arrow(pyarrow.table({"id": [3]})), ARROW),
        (gzip.compress(lines([{"id": 4}])), "Content-Encoding: gzip"),
        (
            pyarrow.compress(b'{"id": 5}', "zstd", asbytes=True),
            "Content-Encoding: zstd",
            "Transfer-Encoding: chunked",
        ),
    ]
    for number, (body, *headers) in enumerate(requests):
        assert pipe.post(body, "", *headers) == (200, {"rows": 1, "rejected": 0, "duplicate": False})
        assert pipe.rows("id") == list(range(number + 1))

    assert pipe.post(b'{"id": 0}\n{broken')[1] == {"rows": 1, "rejected": 1, "duplicate": False}
    assert (pipe.rows("id")[:2], pipe.rejected()[0]["record"]) == ([0, 0], b"{broken")


def test_a_channel_takes_each_offset_once_and_in_order_across_a_kill(wd):
    pipe = HttpPipe(wd, source_columns=True)
    process = pipe.start()
    assert pipe.curl("/channels/a") == (200, {"offset": None})
    assert pipe.post(b"broken", "channel=a&offset=5")[0] == 200
    assert pipe.post([{"id": 6}], "channel=a&offset=6")[0] == 200
    process.kill()
    pipe.start()

    assert pipe.curl("/channels/a") == (200, {"offset": 6})
    answers = [pipe.post([{"id": offset}], f"channel=a&offset={offset}") for offset in (6, 5, 8, 4, 7)]
    assert [status for status, _ in answers] == [200, 200, 409, 409, 200]
    assert answers[0][1]["duplicate"] and answers[2][1]["next"] == 7
    assert pipe.rows("id", "_channel", "_offset") == [(6, "a", 6), (7, "a", 7)]


def test_requests_share_commits_and_concurrent_repeats_are_written_once(wd):
    pipe = HttpPipe(wd)
    wd.config["ingest"]["interval"] = "500ms"
    pipe.start()

    with ThreadPoolExecutor(40) as threads:
        answers = list(
            threads.map(lambda n: pipe.post([{"id": n // 2}], f"channel={n // 2}&offset=0"), range(40))
        )

    assert {status for status, _ in answers} == {200} and pipe.rows("id") == list(range(20))
    assert pipe.location().open().version() < 20


def test_upserts_and_deletes_mix_and_feed_the_change_feed(wd):
    pipe = HttpPipe(wd, key=["shop", "id"], order_by="at", change_feed=True, partition_by=["shop"])
    pipe.start()
    pipe.post([{"shop": "a", "id": n, "at": 5} for n in range(3)])
    version = pipe.location().open().version()
    pipe.post([{"shop": "a", "id": 0}, {"shop": "a", "id": 1, "at": 4}, {"shop": "b", "id": 2}], "op=delete")
    pipe.post([{"shop": "a", "id": 2, "at": 6, "v": "new"}])

    assert pipe.rows("id", "at", "v") == [(1, 5, None), (2, 6, "new")]
    feed = pyarrow.table(pipe.location().open().load_cdf(version + 1)).to_pylist()
    expected = [(0, "delete"), (2, "update_postimage"), (2, "update_preimage")]
    assert sorted((row["id"], row["_change_type"]) for row in feed) == expected
    assert wd.run("changes", "raw.t", "--from", str(version + 1)).stdout.count("\n") == 3


def test_a_refused_request_leaves_no_trace_and_no_token_reaches_a_log(wd):
    pipe = HttpPipe(wd)
    wd.config["ingest"]["max_request"] = "1MiB"
    wd.config["log"] = {"level": "debug"}
    pipe.start()
    row, wrong, table = (
        b'{"id": 1, "trace": 1}\n',
        "another-token-0123456789",
        pyarrow.table({"trace": [1] * 99}),
    )
    refusals = [
        (401, pipe.post(row, token=wrong)),
        (401, pipe.curl("/channels/a", token="")),
        (400, pipe.post(row, "channel=a")),
        (400, pipe.post(row, "op=delete")),
        (400, pipe.post(gzip.compress(row))),
        (400, pipe.post(gzip.compress(row * 9999)[:-9], "", "Content-Encoding: gzip")),
        (400, pipe.post(b"trace,v\n1,01/02/2026\n", "channel=a&offset=0", "Content-Type: text/csv")),
        (400, pipe.post(as_arrow(table)[:-30], "", ARROW)),
        (400, pipe.post(as_arrow(table, compression="zstd"), "", ARROW)),
        (413, pipe.post(row * 99_999)),
        (413, pipe.post(gzip.compress(row * 999_999), "", "Content-Encoding: gzip")),
        (413, pipe.post(b"x\n" * 500_000)),
        (415, pipe.post(row, "", "Content-Encoding: br")),
        (404, pipe.curl("x/channels/a")),
    ]
    assert [status for _, (status, _) in refusals] == [expected for expected, _ in refusals]

    assert pipe.post([{"id": 2}], "channel=a&offset=9")[0] == 200
    assert (pipe.rows("id"), list(pipe.types())) == ([2], ["id", "_rescued"])
    pipe.token_file.write_text(f"\ufeff{wrong}\r\n")
    eventually("the token is replaced", lambda: pipe.post(b"")[0] == 401)
    assert pipe.post(b"", token=wrong)[0] == 200
    assert_hidden(wd, str(refusals), texts=(TOKEN, wrong))


def test_a_pipe_that_has_no_room_answers_429_until_it_has(wd):
    pipe, other = HttpPipe(wd), HttpPipe(wd, "raw.other")
    wd.config["ingest"]["max_request"] = "1MiB"
    other.start()
    host, port = wd.config["ingest"]["listen"].split(":")
    head = f"POST /v1/pipes/raw.t/rows HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\n"
    head += f"Content-Length: {1 << 20}\r\n\r\n"
    eventually("it takes requests", lambda: pipe.post(b"")[0] == 200)

    with socket.create_connection((host, port)) as one, socket.create_connection((host, port)) as two:
        one.sendall(head.encode())
        two.sendall(head.encode())
        eventually("it is full", lambda: pipe.post(b" ")[0] == 429)
        assert other.post([{"id": 1}])[0] == 200

    eventually("it has room", lambda: pipe.post([{"id": 1}])[0] == 200)
    assert pipe.rows("id") == [1]


def test_it_serves_tls_and_listens_only_where_it_is_told(wd, tmp_path):
    pipe, authority = HttpPipe(wd), Certificate.self_signed(tmp_path, "authority")
    own = authority.issue("lake", "subjectAltName=IP:127.0.0.1")
    wd.config["ingest"] |= {"tls_cert_file": str(own.file), "tls_key_file": str(authority.key)}
    assert "tls_key_file" in wd.run("run", code=2).stderr
    wd.config["ingest"]["tls_key_file"] = str(own.key)
    pipe.url, pipe.curl_options = pipe.url.replace("http", "https"), ["--cacert", str(authority.file)]
    pipe.start()

    assert pipe.post([{"id": 1}])[0] == 200
    pipe.url = pipe.url.replace("https", "http")
    assert pipe.post([{"id": 2}])[0] == 0 and pipe.rows("id") == [1]
    del wd.config["ingest"]
    assert "ingest.listen" in wd.run("run", code=2).stderr


@pytest.mark.parametrize("before", [[], [{"id": 0}]])
@pytest.mark.long
def test_a_standby_takes_over_and_the_old_writer_can_acknowledge_nothing(wd, before):
    pipe = HttpPipe(wd)
    writer, first = pipe.start(), pipe.url
    pipe.post(before, "channel=a&offset=0")
    wd.config["cache_dir"] += "2"
    wd.config["ingest"]["listen"] = f"127.0.0.1:{free_port()}"
    wd.spawn("run").wait_for_log("standing by")
    pipe.url = f"http://{wd.config['ingest']['listen']}/v1/pipes/raw.t"
    assert pipe.post([{"id": 1}], "channel=a&offset=1")[0] == 503

    writer.popen.send_signal(signal.SIGSTOP)
    eventually("the standby takes it", lambda: pipe.post([{"id": 1}], "channel=a&offset=1")[0] == 200)
    pipe.url = first
    threading.Timer(0.5, writer.popen.send_signal, [signal.SIGCONT]).start()
    status, answer = pipe.post([{"id": -1}], "channel=a&offset=1")

    assert status == 503 or answer["duplicate"]
    assert pipe.rows("id") == [row["id"] for row in before] + [1]
