"""What counts as a credential, and what does not."""

import copy

import pytest

from tune_loggers.core.secrets import Secrets

pytestmark = pytest.mark.any_version

KEY = "9f8e7d6c5b4a3f2e1d0cZq"
HEX = "0123456789abcdef" * 2 + "01234567"


@pytest.mark.parametrize(
    ("config", "masked"),
    [
        ({"wandb": {"api_key": "abc", "project": "p"}}, {"wandb": {"api_key": "***", "project": "p"}}),
        ({"db": "postgres://u:p@ss@h/d"}, {"db": "postgres://***@h/d"}),
        ({"api_keys": ["abc", KEY]}, {"api_keys": ["***", "***"]}),
        ({"secrets": {"openai": "abc", "count": 2}}, {"secrets": {"openai": "***", "count": 2}}),
        ({"argv": ["--api-key", "abc", "--lr", "1"]}, {"argv": ["--api-key", "***", "--lr", "1"]}),
        ({"argv": ["--use_wandb", HEX, "db.password=a b"]}, {"argv": ["--use_wandb", "***", "db.password=***"]}),
        ({"cmd": "t.py --api-key abc --lr 1"}, {"cmd": "t.py --api-key *** --lr 1"}),
        ({"headers": [["X-Token", KEY]]}, {"headers": [["X-Token", "***"]]}),
        ({"note": f"uses {KEY}", "auth": {"a": KEY}}, {"note": "uses ***", "auth": {"a": "***"}}),
        ({"password": "adam", "optimizer": "adam"}, {"password": "***", "optimizer": "adam"}),
        ({"secret": "dropout", "layer": "dropout"}, {"secret": "***", "layer": "dropout"}),
    ],
)
def test_configs(config, masked):
    given = copy.deepcopy(config)
    assert Secrets().masked_config(given) == masked
    assert given == config
    assert Secrets().masked_config(masked) is masked
    assert Secrets(enabled=False).masked_config(given) is given


def test_names():
    always = "password DB_PASSWORD dbPassword passwords apiKey APIKEY x-api-key api_key_2 client_secret secrets/openai"
    for name in [*always.split(), "hf_token", "aws_secret_access_key", "db_pass", "Authorization"]:
        assert Secrets().masked_config({name: "abc"}) == {name: "***"}
    for name in ["api_key_prod", "token", "myKey", "auth/x", "secret_sauce", "pool_token", "obs/key", "forward_pass"]:
        for value in (KEY, HEX, "123e4567-e89b-12d3-a456-426614174000"):
            assert Secrets().masked_config({name: value}) == {name: "***"}
        for value in ("cls", "resnet50_imagenet_v2", "data/train-00001-of-00010.parquet", f"/tmp/{HEX}/key.pem"):
            assert Secrets().masked_config({name: value}) == {name: value}
    assert Secrets().masked_config({"password": 123456}) == {"password": "***"}


def test_ordinary_configs_are_left_alone():
    config = {"max_tokens": 512, "tokenizer": f"org/model-{HEX}", "revision": HEX, "eos_token": "</s>", "password": ""}
    config |= {"wandb": {"id": KEY, "commit": HEX}, "use_secret": True, "num_secrets": 5000, "api_key": None}
    config |= {"columns": ["password", "email"], "argv": ["--no-password", "--pool-token", "cls", "--commit", HEX]}
    config |= {"model": "sk-learn-random-forest-v2", "arg": "hf_model_name_or_path", "url": "http://h:80/a@b"}
    assert Secrets().masked_config(config) is config


@pytest.mark.parametrize(
    "text",
    [
        f"Incorrect API key provided: <{KEY}>.",
        f"401 for token <{KEY}>",
        f"GET https://h/x?a=1&sig=<{KEY}>&b=2",
        "Authorization: Bearer <abc.def>",
        "Command '['t.py', '--password', '<swordfish>']' failed",
        '{"password": "<a b>", "lr": 1}',
        "Server=h;Pwd=<swordfish>;",
        "train_00001_api_key=<hunter2-0-an>,seed=1",
        f"t.py --use_wandb <{HEX}>",
        f"wandb login <{HEX}>",
        f"https://<{HEX}>@github.com/a/b",
        f"got <sk-proj-{KEY}>, <hf_{'aB' * 17}> and <AKIA{'A1' * 8}>",
        "<-----BEGIN RSA PRIVATE KEY-----\nMIIB+a/9\n-----END RSA PRIVATE KEY-----> is unreadable",
        "Invalid key: dropout",
        "forward pass: shapes differ",
        "Invalid password: must have 8 characters. Missing credentials: none were found",
        "argument --api-key: expected one argument; pass --api-key or set it",
        "KeyError: 'api_key'",
        'Client(api_key=config["api_key"], password=args.password, secret=secret, use_secret=True)',
        "train_a1b2c_00001_pool_token=cls_2026-01-01_12-00-00/checkpoint_000001",
    ],
)
def test_text(text):
    """Angle brackets mark what is masked."""
    parts = text.replace(">", "<").split("<")
    masked = "".join("***" if index % 2 else part for index, part in enumerate(parts))
    assert Secrets().masked_text("".join(parts)) == masked
    assert Secrets().masked_text(masked) == masked


def test_a_found_value_is_masked_in_that_run_only():
    secrets, text = Secrets(), "refused hunter2, p@ss/w0rd and db=pg_u_p_40ss_2Fw0rd_h, but not hunter22"
    secrets.masked_command(["--password", "hunter2", "pg://u:p%40ss%2Fw0rd@h"])
    assert secrets.masked_text(text) == "refused ***, *** and db=pg_u_***_h, but not hunter22"
    assert Secrets().masked_text(text) == text


def test_a_search_space_keeps_its_kinds():
    space = {"db/password": {"kind": "grid", "values": ["a", "b"]}, "pool_token": {"kind": "grid", "values": ["cls"]}}
    assert Secrets().masked_space(space) == space | {"db/password": {"kind": "grid", "values": ["***", "***"]}}


@pytest.mark.parametrize(
    ("name", "lines", "is_left_out"),
    [
        ("settings.py", '+API_KEY = "abc"', True),
        ("settings.py", ' os.environ["DB_PASSWORD"] = "abc"\n+lr = 1', True),
        ("settings.py", '-password: str = "abc"', True),
        ("settings.py", f'+API_KEYS = [\n+    "{KEY}",\n+]', True),
        ("settings.py", f'+TOKEN = "{KEY}"', True),
        ("settings.py", '+connect("hunter2")', True),
        ("a b.yaml", "+  password: swordfish", True),
        ("a.yaml", f"+secrets:\n+  openai: {KEY}", True),
        ("a.yaml", "+password: ${oc.env:PASSWORD}\n+api_key: null\n+pool_token: cls", False),
        ("model.py", '+api_key = os.environ["API_KEY"]\n+login(password=given)\n+    secret: str', False),
        ("model.py", '+url = f"pg://{user}:{password}@h"\n+def f(api_key: str | None = None):', False),
    ],
)
def test_a_diff_loses_only_the_files_with_credentials(name, lines, is_left_out):
    other = b"diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+caf\xe9\n"
    diff = f"diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n{lines}\n".encode() + other
    secrets = Secrets()
    secrets.masked_config({"password": "hunter2"})
    assert secrets.masked_diff(diff) == ((other, [name]) if is_left_out else (diff, []))
