"""The example configuration, under a real kube-scheduler, kube-apiserver and etcd."""

import asyncio
import contextlib
import json
import socket
import subprocess
from collections import Counter

import aiohttp

from coldaisle.models.commands import Limit, Orders
from tests.support.needs import ROOT, need_program
from tests.support.placement import NAMES, pod, serving

API, TOKEN, GATEWAY_PORT = "https://127.0.0.1:6443", "for-this-test", 9476
PODS = "/api/v1/namespaces/default/pods"


def start_cluster(start, folder):
    key = [need_program("openssl"), "genrsa", "-out", folder / "accounts.key", "2048"]
    subprocess.run(key, check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{TOKEN},tester,1,system:masters\n")
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": {"server": API, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "u", "user": {"token": TOKEN}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    example = (ROOT / "deploy" / "kube-scheduler.yaml").read_text()
    example = example.replace("/etc/kubernetes/scheduler.conf", str(folder / "kubeconfig"))
    (folder / "names.yaml").write_text(example + "leaderElection: {leaderElect: false}\n")
    start(
        "etcd",
        "--listen-client-urls=http://127.0.0.1:2379",
        "--advertise-client-urls=http://127.0.0.1:2379",
        "--listen-peer-urls=http://127.0.0.1:2380",
    )
    start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certs",
        "--token-auth-file=tokens.csv",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        f"--service-account-issuer={API}",
        # No controller or kubelet runs, to make accounts or to lift a new node's taint.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    )


class Cluster:
    def __init__(self, session):
        self._session = session

    async def call(self, method, path, body=None):
        async with self._session.request(method, API + path, json=body, ssl=False) as response:
            assert response.ok, await response.text()
            return await response.json()

    async def until(self, path, find):
        async with asyncio.timeout(120):
            while True:
                with contextlib.suppress(aiohttp.ClientError, AssertionError):
                    if found := find(await self.call("GET", path)):
                        return found
                await asyncio.sleep(0.2)

    async def add_node(self, name):
        room = {"cpu": "64", "memory": "1Ti", "pods": "110", "nvidia.com/gpu": "8"}
        node = {"metadata": {"name": name}, "status": {"capacity": room, "allocatable": room}}
        await self.call("POST", "/api/v1/nodes", node)

    async def bound(self, *names):
        for name in names:
            await self.call("POST", PODS, pod(name))
        return [await self.until(f"{PODS}/{n}", lambda p: p["spec"].get("nodeName")) for n in names]

    async def clear(self):
        await self.call("DELETE", f"{PODS}?gracePeriodSeconds=0")


@contextlib.asynccontextmanager
async def running_cluster(start, folder, node_cache):
    start_cluster(start, folder)
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session:
        cluster = Cluster(session)
        await cluster.until("/api/v1/namespaces/default", bool)
        for name in NAMES:
            await cluster.add_node(name)
        config = folder / "names.yaml"
        if not node_cache:
            config.write_text(config.read_text().replace("Capable: true", "Capable: false"))
        start("kube-scheduler", f"--config={config}", "--secure-port=0")
        yield cluster


async def test_pods_go_where_coldaisle_prefers_and_are_still_bound_without_it(start, tmp_path):
    async with running_cluster(start, tmp_path, node_cache=True) as cluster:
        # Left alone, the scheduler would pick among these equal nodes by chance.
        for cool in "gpu03", "gpu08", "gpu05":
            async with serving(tmp_path, GATEWAY_PORT) as served:
                served.step(cool=cool)
                assert (await served.ask("rank", {}))[1]["chosen"] == [cool]
                assert await cluster.bound(f"to-{cool}") == [cool]
            await cluster.clear()

        async with serving(tmp_path, GATEWAY_PORT) as served:
            served.step()
            burst = await cluster.bound("a", "b", "c", "d")
            assert Counter(name < "gpu05" for name in burst) == {True: 2, False: 2}
            await cluster.clear()

            served.step(orders=[Orders(limits=(Limit("budgets.row-1", 14e3),))])
            assert sorted(await cluster.bound("e", "f", "g", "h")) == NAMES[4:]
            await cluster.call("POST", PODS, pod("refused"))
            why = await cluster.until(f"{PODS}/refused", lambda p: p["status"].get("conditions"))
            assert "4 coldaisle: row-1 would peak at" in why[0]["message"]

            served.now_s += 600
            assert (await cluster.bound("while-stale"))[0] in NAMES[:4]
        await cluster.clear()
        assert (await cluster.bound("while-dead"))[0] in NAMES
        with socket.create_server(("127.0.0.1", GATEWAY_PORT)):
            assert (await cluster.bound("while-hung"))[0] in NAMES


async def test_whole_node_objects_work_too(start, tmp_path):
    async with (
        running_cluster(start, tmp_path, node_cache=False) as cluster,
        serving(tmp_path, GATEWAY_PORT) as served,
    ):
        served.step(cool="gpu02", orders=[Orders(limits=(Limit("budgets.row-2", 14e3),))])
        first, *rest = await cluster.bound("a", "b", "c", "d")
        assert (first, sorted(rest)) == ("gpu02", ["gpu01", "gpu03", "gpu04"])
        await cluster.call("POST", PODS, pod("refused"))
        why = await cluster.until(f"{PODS}/refused", lambda p: p["status"].get("conditions"))
        assert "4 coldaisle: row-2 would peak" in why[0]["message"]
