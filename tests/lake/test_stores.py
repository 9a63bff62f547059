"""Lakes on S3 and Azure: conditional puts, multipart uploads and credentials."""

import hashlib
import json
import re
import time

import pytest

from harness.faults import (
    assert_equal_without_rebuild,
    change,
    create_tables,
    set_wal_sender_timeout,
    slot_position,
    versions,
    wal_end,
)
from harness.proxies import (
    HttpProxy,
    Listener,
    Reply,
    anything,
    checkpoints,
    commits,
    drop,
    fail,
    fail_after,
    ignore_precondition,
    swallow,
    writes,
)
from harness.system import eventually

pytest_plugins = ["harness.store_fixtures"]


@pytest.fixture(params=["minio", "azurite"])
def cloud(request, wd):
    """A proxy before the lake of `wd`, on each kind of store."""
    store = request.getfixturevalue(request.param)
    with HttpProxy(store.port) as front:
        store.attach(wd, front.port)
        yield front


@pytest.fixture
def metadata_service(wd):
    """Stands in for each cloud's instance metadata service, which nothing may call."""
    with Listener() as listener:
        host = f"127.0.0.1:{listener.port}"
        wd.environment |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], host)
        wd.environment |= dict.fromkeys(["AWS_METADATA_ENDPOINT", "IDENTITY_ENDPOINT"], f"http://{host}")
        yield listener
        assert listener.accepted == 0


def take_keys_out_of_the_configuration(wd, metadata_service):
    options = wd.config["lake"]["options"]
    options["aws_metadata_endpoint"] = f"http://127.0.0.1:{metadata_service.port}"
    return {key: options.pop(key) for key in ("aws_access_key_id", "aws_secret_access_key")}


def assert_source_is_untouched(db):
    assert db.value("SELECT count(*) FROM pg_replication_slots") == 0
    assert db.value("SELECT count(*) FROM pg_publication") == 0


@pytest.mark.long
def test_whole_life_of_a_table_works_on_an_object_store(db, wd, cloud):
    create_tables(db)
    wd.assert_equal("t", "bag")
    change(db)
    wd.assert_equal("t", "bag")

    wd.run("resync", "public.t")
    change(db)
    wd.config["cache_dir"] = str(wd.home / "empty-cache")
    wd.assert_equal("t", "bag")
    wd.run("maintain", "--purge")
    change(db)

    wd.assert_equal("t", "bag")
    wd.run("verify")
    assert all(r.headers.get("if-none-match") == "*" for r in cloud.requests if commits("t")(r))


@pytest.mark.long
def test_large_file_is_uploaded_in_parts_and_a_failed_part_is_sent_again(db, wd, cloud):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v bytea); ALTER TABLE t ALTER v SET STORAGE EXTERNAL")
    db.sql("""INSERT INTO t SELECT g, (SELECT string_agg(sha512(int4send(g * 10000 + n)), '')
                                       FROM generate_series(1, 1000) n)
              FROM generate_series(1, 600) g""")

    def part(request):
        return "partNumber=" in request.target or "comp=block&" in request.target

    failed = cloud.on(part, fail(), skip=1, times=1)

    wd.assert_equal("t")
    assert failed.hits


@pytest.mark.parametrize("fault", [swallow, fail_after])
@pytest.mark.long
def test_commit_whose_reply_is_lost_is_read_back_and_lands_once(db, wd, cloud, fault):
    create_tables(db)
    wd.once()
    old = versions(wd)
    change(db)
    cloud.on(commits("bag"), fault, times=1)

    log = wd.once()

    assert "read back" in log and "retrying" not in log
    assert versions(wd) == [version + 1 for version in old]
    assert_equal_without_rebuild(wd)


@pytest.mark.parametrize(
    ("lost", "fault"), [(commits("bag"), drop), (checkpoints, swallow)], ids=["commit", "checkpoint_reply"]
)
def test_lost_message_does_not_make_the_writer_give_up(db, wd, proxy, lost, fault):
    create_tables(db)
    service = wd.start()
    wd.sync()

    rule = proxy.on(lost, fault, times=1)
    change(db)

    assert_equal_without_rebuild(wd)
    assert rule.hits and service.running and "standing by" not in service.log()


def test_store_that_ignores_put_if_absent_is_refused_at_start(db, wd, minio):
    create_tables(db)
    with HttpProxy(minio.port) as careless:
        minio.allow_anonymous(minio.attach(wd, careless.port))
        careless.on(lambda request: request.method == "PUT", ignore_precondition)

        message = wd.once(code=2)

        assert "put-if-absent" in message or "conditional" in message
        assert careless.count(writes("/public/")) == 0
    assert_source_is_untouched(db)


def test_refused_credentials_are_named_and_never_printed(db, wd, cloud):
    create_tables(db)
    options, wrong = wd.config["lake"]["options"], "d3Jvbmcta2V5"
    options["aws_secret_access_key" if "aws_endpoint" in options else "azure_storage_account_key"] = wrong

    message = wd.once(code=2)

    assert "credentials" in message and wrong not in message
    assert_source_is_untouched(db)


def test_missing_bucket_is_named(db, wd, cloud):
    create_tables(db)
    wd.config["lake"]["url"] = wd.config["lake"]["url"].replace("://bucket", "://absent")

    assert "absent" in wd.once(code=2)
    assert_source_is_untouched(db)


def test_store_that_is_down_at_start_is_worth_another_try(db, wd, minio):
    create_tables(db)
    with Listener() as dead:
        minio.attach(wd, dead.port)

        wd.once(code=1)

    assert_source_is_untouched(db)


@pytest.mark.parametrize("scheme", ["s3", "az", "gs"])
def test_no_credentials_is_refused_before_any_connection(db, wd, metadata_service, scheme):
    create_tables(db)
    address = f"http://127.0.0.1:{metadata_service.port}"
    options = {
        "s3": {"aws_endpoint": address, "aws_metadata_endpoint": address, "aws_allow_http": "true"},
        "az": {
            "azure_storage_account_name": "nobody",
            "azure_storage_endpoint": address,
            "azure_msi_endpoint": address,
            "azure_allow_http": "true",
        },
        "gs": {"google_base_url": address},
    }
    wd.config["lake"] = {"url": f"{scheme}://bucket/lake", "options": options[scheme]}

    assert "instance_credentials" in wd.once(code=2)
    assert_source_is_untouched(db)


def test_credentials_come_from_the_environment(db, wd, minio, metadata_service):
    create_tables(db)
    minio.attach(wd)
    keys = take_keys_out_of_the_configuration(wd, metadata_service)
    wd.environment |= {name.upper(): value for name, value in keys.items()}

    wd.assert_equal("t", "bag")


def write_profiles(wd, metadata_service, text):
    """The keys of the store become the profile `base`. Whatever AWS's library asks for stays on loopback."""
    keys = take_keys_out_of_the_configuration(wd, metadata_service)
    endpoint = wd.config["lake"]["options"]["aws_endpoint"]
    (wd.home / ".aws").mkdir()
    (wd.home / ".aws/credentials").write_text("[base]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()))
    (wd.home / ".aws/config").write_text(text)
    wd.environment |= {
        "AWS_PROFILE": "lake",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{metadata_service.port}",
    }
    wd.environment |= {f"AWS_ENDPOINT_URL_{service}": endpoint for service in ("STS", "SSO", "SSO_OIDC")}


def signed_with(proxy):
    """The key and the region of each request to the lake."""
    signatures = (request.headers["authorization"] for request in proxy.requests if "/bucket" in request.path)
    return {re.search(r"Credential=([^/]+)/\d+/([^/]+)", signature).groups() for signature in signatures}


def test_aws_profile_gives_the_region_the_endpoint_and_a_role(db, wd, minio, proxy, metadata_service):
    create_tables(db)
    profile = "role_arn = arn:aws:iam::123456789012:role/lake\nsource_profile = base\nregion = eu-north-1"
    write_profiles(
        wd, metadata_service, f"[profile lake]\n{profile}\nendpoint_url = http://127.0.0.1:{proxy.port}"
    )

    def with_arn(_request, forward):
        """MinIO leaves out the name of the session, which AWS's library reads."""
        body = forward().body
        return Reply(200, body.replace(b"<Arn></Arn>", b"<Arn>arn:aws:sts::1:assumed-role/lake/a</Arn>"))

    proxy.on(lambda request: b"Action=AssumeRole" in request.body, with_arn)
    for key in ("aws_region", "aws_endpoint"):
        del wd.config["lake"]["options"][key]

    wd.assert_equal("t", "bag")

    ((key, region),) = signed_with(proxy)
    assert key != minio.KEY_ID and region == "eu-north-1"


def test_aws_profile_signs_in_with_sso(db, wd, minio, proxy, metadata_service):
    create_tables(db)
    start_url, keys = "https://sso.example.test/start", minio.temporary_credentials()
    profile = f"sso_start_url = {start_url}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = lake"
    write_profiles(wd, metadata_service, f"[profile lake]\n{profile}")
    names = ("accessKeyId", "secretAccessKey", "sessionToken")
    granted = dict(zip(names, keys.values(), strict=True)) | {"expiration": int(time.time() + 3600) * 1000}
    portal = proxy.on(
        lambda request: request.path == "/federation/credentials",
        lambda _request, _forward: Reply(200, json.dumps({"roleCredentials": granted}).encode()),
    )
    assert re.search("AWS profile gives no credentials.*(?i:sso)", wd.once(code=2))

    token = wd.home / f".aws/sso/cache/{hashlib.sha1(start_url.encode()).hexdigest()}.json"
    token.parent.mkdir(parents=True)
    token.write_text(json.dumps({"accessToken": "signed-in", "expiresAt": "2999-01-01T00:00:00Z"}))
    wd.assert_equal("t", "bag")

    assert [hit.headers["x-amz-sso_bearer_token"] for hit in portal.hits] == ["signed-in"]
    assert {key for key, _ in signed_with(proxy)} == {keys["aws_access_key_id"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "[profile lake]\nrole_arn = arn:aws:iam::1:role/a\ncredential_source = Ec2InstanceMetadata",
            "instance_cred",
        ),
        ("[profile lake]\nrole_arn = arn:aws:iam::1:role/a\nsource_profile = absent", "absent"),
        ("[profile lake]\ncredential_process = false", "external process"),
        ("[profile other]\nregion = us-east-1", "AWS_PROFILE"),
        ("[profile lake]\nhunter2", "line 2"),
    ],
)
def test_aws_profile_that_gives_no_credentials_is_refused_with_the_cause(
    db, wd, minio, metadata_service, text, cause
):
    minio.attach(wd)
    write_profiles(wd, metadata_service, text)

    message = wd.once(code=2)

    assert cause in message and "hunter2" not in message
    assert_source_is_untouched(db)


def test_google_workload_identity_federation_is_refused_by_name(db, wd, metadata_service):
    address, file = f"http://127.0.0.1:{metadata_service.port}", wd.home / "federation.json"
    file.write_text(json.dumps({"type": "external_account", "token_url": address}))
    wd.environment["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
    wd.config["lake"] = {"url": "gs://bucket/lake", "options": {"google_base_url": address}}

    assert re.search("external_account.*workload identity federation.*service account", wd.once(code=2))


def list_nothing(_request, _forward):
    return Reply(200, b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>")


def list_backwards(_request, forward):
    reply = forward()
    objects = re.findall(rb"<Contents>.*?</Contents>", reply.body)
    return Reply(reply.status, reply.body.replace(b"".join(objects), b"".join(objects[::-1])))


@pytest.mark.parametrize(
    "from_offset", [list_nothing, fail(400, "InvalidRequest")], ids=["OneLake", "directory bucket"]
)
@pytest.mark.long
def test_store_that_cannot_list_from_an_offset_or_in_order_serves(db, wd, proxy, from_offset):
    create_tables(db)
    offsets = proxy.on(lambda request: "start-after=" in request.target, from_offset)
    proxy.on(lambda request: "list-type=" in request.target, list_backwards)
    wd.once()
    change(db)
    wd.once()
    wd.run("maintain", "--purge")
    assert proxy.count(writes("_last_checkpoint"))

    change(db)
    wd.assert_equal("t", "bag")
    wd.run("verify")

    assert offsets.hits and wd.copies("t") == 0


@pytest.mark.long
def test_expired_credentials_hold_the_slot_until_their_file_is_renewed(
    db, wd, minio, proxy, metadata_service
):
    create_tables(db)
    set_wal_sender_timeout(db, "3s")
    take_keys_out_of_the_configuration(wd, metadata_service)
    file, draft = wd.home / "credentials", wd.home / "credentials.new"
    wd.environment["AWS_SHARED_CREDENTIALS_FILE"] = str(file)

    def renew():
        keys = minio.temporary_credentials()
        draft.write_text("[default]\n" + "".join(f"{name} = {value}\n" for name, value in keys.items()))
        draft.replace(file)
        return keys

    old = renew()
    service = wd.start()
    wd.sync()

    proxy.on(lambda r: old["aws_access_key_id"] in r.headers["authorization"], fail(400, "ExpiredToken"))
    change(db)
    committed = wal_end(db)
    service.wait_for_log("ExpiredToken")
    eventually("it has tried again", lambda: service.log().count("retrying;") > 2)
    assert slot_position(db) < committed
    renew()

    assert_equal_without_rebuild(wd)
    assert service.running
    assert old["aws_secret_access_key"] not in service.log() and old["aws_session_token"] not in service.log()


def test_running_service_outlasts_an_outage_of_the_store(db, wd, proxy):
    create_tables(db)
    service = wd.start()
    wd.sync()

    outage = proxy.on(anything, drop)
    change(db)
    eventually("its requests have failed for good", lambda: "retrying" in service.log())
    outage.lift()

    assert_equal_without_rebuild(wd)
    assert service.running


@pytest.mark.parametrize("method", ["PUT", "POST"])
def test_connection_that_was_closed_under_a_request_costs_no_failure(db, wd, proxy, method):
    create_tables(db)
    rule = proxy.on(lambda request: request.method == method, drop, times=1)

    assert "retrying" not in wd.once()

    assert len(rule.hits) == 1
    wd.assert_equal("t", "bag")
