"""HYMOD: a soil store that feeds one slow tank and three quick ones."""

from pathlib import Path

import pandas as pd


def simulate(capacity, shape, quick_share, slow_rate, quick_rate):
    record = pd.read_csv(Path(__file__).with_name("record.csv"), sep=";")
    most, soil, slow, quick, rows = capacity / (1 + shape), 0.0, 0.0, [0.0] * 3, []
    for rain, demand in zip(record["rain (mm)"], record["demand (mm)"], strict=True):
        filled = 1 - max(1 - soil / most, 0) ** (1 / (1 + shape))
        wet = most * (1 - (1 - min(filled + rain / capacity, 1)) ** (1 + shape))
        excess, soil = rain - (wet - soil), wet * (1 - min(demand / most, 1))
        slow, flow = slow + (1 - quick_share) * excess, quick_share * excess
        for tank, stored in enumerate(quick):
            flow, quick[tank] = quick_rate * (stored + flow), (1 - quick_rate) * (stored + flow)
        rows.append((flow + slow_rate * slow, soil))
        slow *= 1 - slow_rate
    days = pd.to_datetime(record["date"], dayfirst=True)
    return pd.DataFrame(rows, index=days, columns=["flow", "soil"])
