import pytest

from paceline.store.folder import RunFolder

pytestmark = [pytest.mark.full, pytest.mark.parametrize("site", ["ssh"], indirect=True)]

XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=811, GPU has fallen off the bus."


@pytest.mark.parametrize(("failing", "code"), [("n1", 4), ("n[12]", 3)])
def test_a_spare_host_takes_over_from_one_that_fails_and_finished_pairs_count(site, failing, code):
    # The baseline's second launch and its later ones fail on these hosts.
    fault = f"case $(hostname):$PACELINE_RANK in {failing}:*00[3-9]-baseline*) echo '{XID}'; exit 1;; esac"
    spec = site.write_spec(
        workload={"command": ["sh", "-c", f"{fault}; exec python3 train.py"]},
        cluster=site.cluster.section(nodes=1, replace_bad_nodes=2),
        gate={"launch_noise": "90%", "max_pairs": 2},
    )
    found, result = site.run("gate", spec, "--out", site.out)
    assert found == code and "were replaced: n1." in " ".join(result["notes"]), result
    assert [node.host for node in RunFolder(site.out).manifest().nodes] == ["n2"]
    if code == 4:
        assert result["pairs"] == 2 and "Resumed with 1 pair from n1" in result["notes"][0]
    else:
        assert "has no spare" in result["reasons"][-1]
