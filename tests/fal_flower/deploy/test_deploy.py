import stat
import tomllib
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.verification import PolicyBuilder, Store

from fal_flower.config.parse import load, validate
from fal_flower.deploy.bundle import write_federation
from fal_flower.deploy.credentials import make_node_key
from fal_flower.support.errors import InputError
from tests.fal_flower.deploy.federation import deployed
from tests.helpers import ROOT, STATEFUL, free_port, outcome

PLUGIN = """
def by_number():
    return lambda reports: [(report.client + 1) / 6 for report in reports]
"""


def write(host="fl.example.org", public_keys=None, **keys):
    config, target = load(None, {"clients": 2} | keys), Path("bundle").absolute()
    write_federation(config, target, host, 8000, public_keys or {})
    return target


@pytest.mark.slow
def test_three_real_supernodes_give_the_bytes_of_the_simulation(train, tiny):
    keys = {"rounds": 2, "train-size": 100, "image-size": 9, "freeze": "1"} | STATEFUL
    with deployed(tiny | keys, "127.0.0.1", free_port()) as federation:
        federation.start_server()
        federation.register()
        for site in range(3):
            federation.start_site(site)
        assert federation.run().wait(400) == 0
        assert "Round 2/2" in federation.said("run")
        lines = federation.said("site-0").splitlines()[2:]
    assert outcome(federation.out) == outcome(train(**keys))
    assert [line.split(", ")[1].partition(":")[0] for line in lines] == [
        *("query", "query.trial", "train", "train", "evaluate")
    ]
    assert '"train_counts":{' in lines[0]
    assert "sent arrays and state (" in lines[2]


@pytest.mark.slow
def test_the_scripts_of_release_0_1_0_still_run(train, tiny):
    keys, port = {"clients": 1, "rounds": 1}, free_port()
    with deployed(tiny | keys, "127.0.0.1", port) as federation:
        for script in (ROOT / "tests/release/federation").rglob("*.sh"):
            target = Path("federation", script.parent.name, script.name)
            target.write_text(script.read_text().replace("8000", str(port)))
        federation.start_server()
        federation.register()
        federation.start_site(0, PORT=str(free_port()))
        federation.run().wait(400)
    assert outcome(federation.out) == outcome(train(**keys))


def test_private_files_are_private_and_a_site_may_keep_its_own_key():
    Path("mine.pub").write_bytes(b"\xef\xbb\xbf" + make_node_key().public[:-1] + b" me@lab\r\n")
    target = write(public_keys={1: Path("mine.pub")})
    secrets = [p for p in target.rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()]
    assert {str(p.relative_to(target)) for p in secrets} == {"server/server.key", "site-0/key"}
    secret = target / "operator/secret"
    assert {stat.S_IMODE(path.stat().st_mode) for path in [*secrets, secret]} == {0o600}
    text = secret.read_bytes().strip()
    assert [p for p in target.rglob("*") if p.is_file() and text in p.read_bytes()] == [secret]
    assert (target / "operator/site-1.pub").read_bytes()[:-1] in Path("mine.pub").read_bytes()
    with pytest.raises(InputError, match="already exists"):
        write()


def test_the_certificate_is_valid_for_the_host():
    authority, server = (
        x509.load_pem_x509_certificate((target / name).read_bytes())
        for target in [write()]
        for name in ("site-0/ca.crt", "server/server.pem")
    )
    policy = PolicyBuilder().store(Store([authority]))
    assert policy.build_server_verifier(x509.DNSName("fl.example.org")).verify(server, [])


def test_the_app_holds_the_config_and_the_plugin_sources(monkeypatch):
    Path("my_rules.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(Path.cwd())
    app = write(strategy="my_rules:by_number") / "operator/app"
    assert (app / "my_rules.py").read_text() == PLUGIN
    assert Path("bundle/site-1/plug-ins/my_rules.py").read_text() == PLUGIN
    declared = tomllib.loads((app / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert validate(declared) == load(None, {"clients": 2, "strategy": "my_rules:by_number"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "https://fl.example.org"}, "no scheme"),
        ({"host": "0.0.0.0"}, "sites reach"),
        ({"host": "a;reboot"}, "--host"),
        ({"public_keys": {2: Path("good.pub")}}, "0 to 1"),
        ({"public_keys": dict.fromkeys([0, 1], Path("good.pub"))}, "same public key"),
        ({"public_keys": {0: Path("private")}}, "not an OpenSSH public key"),
        ({"public_keys": {0: Path("edwards.pub")}}, "not an ECDSA key"),
        ({"model": "no_such_module:net"}, "cannot find"),
    ],
)
def test_bad_input_writes_nothing(options, message):
    edwards = ed25519.Ed25519PrivateKey.generate().public_key()
    Path("edwards.pub").write_bytes(edwards.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    for name, content in zip(("good.pub", "private"), make_node_key(), strict=True):
        Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        write(**options)
    assert not list(Path().glob("*bundle*"))
