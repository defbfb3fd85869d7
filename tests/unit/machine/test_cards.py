"""The listed cards, their names, and the flags that describe a machine."""

import argparse
import json
import re
import shlex
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from torchtitan_ext.cli.machine import add_machine_flags, given_machine_flags, machine_from_arguments
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.cards import CARDS, find_card, near_misses
from torchtitan_ext.machine.pcie import Link, slowest_link
from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.planner import gpu as planned
from torchtitan_ext.planner.machine import GPU, Machine, describe_machine
from torchtitan_ext.planner.rates import Rates, save_rates

# The makers' boost clocks in MHz, which the table does not hold.
BOOST = {
    "3060": 1777, "3060 8GB": 1777, "3060 Ti": 1665, "3070": 1725, "3070 Ti": 1770, "3080": 1710, "3080 12GB": 1710,
    "3080 Ti": 1665, "3090": 1695, "3090 Ti": 1860, "4060": 2460, "4060 Ti": 2535, "4060 Ti 8GB": 2535, "4070": 2475,
    "4070 Super": 2475, "4070 Ti": 2610, "4070 Ti Super": 2610, "4080": 2505, "4080 Super": 2550, "4090": 2520,
    "5060": 2497, "5060 Ti": 2572, "5060 Ti 8GB": 2572, "5070": 2512, "5070 Ti": 2452, "5080": 2617, "5090": 2407,
    "A4000": 1560, "A4500": 1650, "A5000": 1695, "A6000": 1800, "4000 Ada": 2175, "5000 Ada": 2550, "6000 Ada": 2505,
    "PRO 6000": 2617, "PRO 6000 Max-Q": 2280, "PRO 6000 Server": 2430,
}  # fmt: skip


def _arguments(words):
    parser = argparse.ArgumentParser()
    add_machine_flags(parser)
    return parser.parse_args(shlex.split(words))


def described(words):
    return machine_from_arguments(_arguments(f"{words} --host-memory 64GiB"), "cpu")


def test_the_peaks_follow_from_the_multiprocessors_and_the_clock():
    for name, megahertz in BOOST.items():
        card, per_tick = find_card(name), 1024 if re.search("A|PRO", name) else 512
        assert card.peak_flops == pytest.approx(card.multiprocessors * megahertz * 1e6 * per_tick, rel=0.003), name


def test_each_card_is_found_by_its_own_name_however_it_is_spaced():
    for card in CARDS:
        assert find_card(card.name) is find_card(card.name.lower().replace("rtx ", "rtx")) is card


@pytest.mark.parametrize(
    ("name", "gib", "card"),
    [
        ("5060 Ti", 0, "RTX 5060 Ti"),
        ("5060ti", 0, "RTX 5060 Ti"),
        ("5060ti8gb", 0, "RTX 5060 Ti 8GB"),
        ("rtx-4070tisuper", 0, "RTX 4070 Ti Super"),
        ("RTX 3060 12 GB", 0, "RTX 3060"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 15.6, "RTX 4070 Ti Super"),
        ("NVIDIA GeForce RTX 3060", 7.7, "RTX 3060 8GB"),
        ("NVIDIA GeForce RTX 3060", 11.7, "RTX 3060"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 95, "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 95, "RTX PRO 6000 Max-Q"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 95, "RTX PRO 6000 Server"),
        ("Tesla V100-SXM2-32GB", 31.7, "V100 32GB"),
        ("NVIDIA A10G", 22, "A10G"),
        ("NVIDIA GH200 144G HBM3e", 142, "GH200 144GB"),
        ("AMD Instinct MI250X / MI250", 64, "MI250"),
        ("NVIDIA GeForce RTX 4090 D", 23.5, None),
        ("NVIDIA GeForce RTX 5070 Ti Laptop GPU", 11.5, None),
        ("NVIDIA GeForce RTX 5080 SUPER", 23.5, None),
        ("NVIDIA RTX 4000 SFF Ada Generation", 19.5, None),
        ("Quadro RTX 6000", 23.5, None),
    ],
)
def test_a_name_means_that_very_card_or_none(name, gib, card):
    assert getattr(find_card(name, int(gib * GIB)), "name", None) == card


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("RTX4091", ["RTX 4090"]),
        ("4080s", ["RTX 4080 Super"]),
        ("4070 supr", ["RTX 4070 Super"]),
        ("RTX 5000", ["RTX A5000", "RTX 5000 Ada"]),
        *((name, []) for name in ("5050", "4090 Laptop", "H800", "B100", "L20", "RX 7900", "PRO 5000", "")),
    ],
)
def test_only_a_slip_gets_a_suggestion(name, meant):
    assert [card.name for card in near_misses(name)] == meant


def test_the_size_that_a_plain_name_means_is_shown():
    assert str(described("--gpu 5060ti")).startswith(
        '1 x RTX 5060 Ti of 15.6 GiB (the other size is "RTX 5060 Ti 8GB")'
    )
    assert str(described("--gpu '5060 Ti 8GB'")) == "1 x RTX 5060 Ti 8GB of 7.6 GiB and 64.0 GiB of host memory"
    assert described("--gpu 3060 --gpu-memory 8GiB").speeds().memory_bytes_per_second == 0.8 * 240e9


@pytest.mark.parametrize(
    ("words", "gb_per_second", "said"),
    [
        ("--gpu 4090", 31.5, "PCIe 4.0 x16 (assumed; --pcie"),
        ("--gpu 4090 --gpus 2", 31.5, "a desktop gives them 8 or 4 lanes each"),
        ("--gpu H100 --gpus 2", 63, "PCIe 5.0 x16 (assumed; --pcie"),
        ("--gpu 4090 --gpus 2 --pcie 4x8", 15.75, "over PCIe 4.0 x8"),
        ("--gpu 4090 --pcie 'Gen 5 x4'", 7.875, "PCIe 4.0 x4, which is all that the card can use of PCIe 5.0 x4"),
        ("--gpu 5060ti --pcie 3.0x16", 7.875, "PCIe 3.0 x8, which"),
        ("--gpu-memory 24GiB --pcie 5x16", 63, "over PCIe 5.0 x16"),
        ("--gpu GH200", 450, "over NVLink"),
    ],
)
def test_the_link_is_the_lesser_of_the_cards_and_the_slots(words, gb_per_second, said):
    speeds = described(words).speeds()
    assert speeds.bus_bytes_per_second == pytest.approx(0.75 * gb_per_second * 1e9) and said in speeds.source
    assert ("assumed" in speeds.source) == ("--pcie" not in words and "GH200" not in words)


def test_any_card_can_be_described_as_a_listed_one_is():
    words = "--gpu-memory 11.6GiB --gpu-tflops 25.5 --gpu-bandwidth 360GB/s --gpu-arch 8.6 --pcie 4x16"
    own, listed = described(words), described("--gpu 3060")
    assert replace(own.speeds(), source="") == replace(listed.speeds(), source="")
    assert own.speeds().source == "your 25.5 TFLOPS and 360 GB/s of memory bandwidth, over PCIe 4.0 x16"
    assert (own.gpu.architecture, own.gpu.has_bf16, own.gpu.has_float8) == ("sm_86", True, False)
    assert given_machine_flags(_arguments(words)) == words.split()
    assert not described("--gpu-memory 8GiB --gpu-arch sm_75").gpu.has_bf16
    assert "a guess of 900 GB/s" in described("--gpu-memory 8GiB --gpu-tflops 20").speeds().source


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpu 5050", "Choose from T4, .* leave out --gpu and give --gpu-memory, --gpu-tflops"),
        ("--gpu '4090 48GB'", 'listed with 24 GB. For another size, use --gpu "RTX 4090" with --gpu-memory'),
        ("--gpu 4090 --pcie 8x4", "--pcie is '8x4'. .* such as 4x8"),
        ("--gpu 4090 --gpu-tflops fast", "--gpu-tflops is 'fast'"),
        ("--gpu 4090 --gpu-tflops nan", "--gpu-tflops is nan"),
        ("--gpu 4090 --gpu-tflops 88e12", "in TFLOPS, such as 88"),
        ("--gpu 4090 --gpu-bandwidth 1.8", "in GB/s, such as 448"),
        ("--gpu 4090 --gpu-arch ampere", "such as 8.6"),
        ("--gpu-arch 8.6", "Add --gpu-memory"),
        ("--pcie 4x8", "--pcie is for a GPU"),
        ("--gpu GH200 --pcie 4x8", "Leave out --pcie"),
    ],
)
def test_a_bad_description_gets_the_fix(words, message):
    with pytest.raises(UserError, match=message):
        described(words)


def test_the_users_figures_come_before_measured_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save_rates(Rates(5e9, 7e12, 1e9, "RTX 4090"))
    here = Machine(1, GPU(GIB, "RTX 4090", link=Link(4, 16)), GIB, is_this_one=True)
    moved, faster = replace(here, pcie=Link(4, 8)), replace(here, gpu=replace(here.gpu, peak_flops=100e12))
    rates = [(each.speeds().matmul_flops, each.speeds().bus_bytes_per_second) for each in (here, moved, faster)]
    assert rates == [(7e12, 5e9), (7e12, 0.75 * 15.75e9), (75e12, 5e9)]


def _plug_in(root, *devices):
    """Each device, from the CPU's port down to the GPU, is its id, its best GT/s and its present lanes."""
    folder = root / "sys/devices/pci0000:00"
    for bus_id, rate, lanes in devices:
        folder /= bus_id
        folder.mkdir(parents=True, exist_ok=True)
        idle = {"current_link_speed": "2.5 GT/s PCIe", "current_link_width": lanes, "class": "0x060400"}
        for name, text in (idle | {"max_link_speed": f"{rate} GT/s PCIe"}).items():
            (folder / name).write_text(f"{text}\n")
    (folder / "class").write_text("0x030000\n")
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / bus_id).symlink_to(folder)


def test_the_link_of_the_gpus_here_is_the_slowest_on_their_way_to_the_cpu(tmp_path, monkeypatch):
    _plug_in(tmp_path, ("port", "16.0", 8), ("first", "32.0", 8))
    _plug_in(tmp_path, ("uplink", "8.0", 4), ("chipset", "16.0", 4), ("slot", "16.0", 16), ("second", "32.0", 16))
    _plug_in(tmp_path, ("emulated", "2.5", 1), ("guest", "16.0", 16))
    assert slowest_link(["guest"], tmp_path) == Link(4, 16)
    assert slowest_link(["absent", None], tmp_path) is None

    found = [["first", "second"], "NVIDIA GeForce RTX 5090", 31 * GIB, True, [], True, "sm_120", 170]
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=0, stdout=json.dumps(found)))
    monkeypatch.setattr(planned, "refuse_unusable_gpus", lambda _: None)
    monkeypatch.setattr(planned, "slowest_link", lambda bus_ids: slowest_link(bus_ids, tmp_path))
    assert describe_machine("auto", gpus=1).link == Link(4, 8)
    assert str(describe_machine("auto")).startswith("2 x NVIDIA GeForce RTX 5090 of 31.0 GiB on PCIe 3.0 x4 and ")
