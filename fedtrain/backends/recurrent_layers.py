"""Which recurrent layers the backends' own loops over time can stand in for."""

from typing import Any

import keras


def is_plain_lstm_or_gru(layer: Any) -> bool:
    if type(layer) not in (keras.layers.LSTM, keras.layers.GRU):
        return False
    cell = layer.cell
    return (
        cell.activation is keras.activations.tanh
        and cell.recurrent_activation is keras.activations.sigmoid
        and getattr(cell, "reset_after", True)
        and not (cell.recurrent_dropout or layer.stateful)
        and (cell.implementation == 2 or not cell.dropout)
    )
