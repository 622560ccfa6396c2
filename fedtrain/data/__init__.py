"""From files and Python objects to clients. Nothing here imports TensorFlow.

`loading` runs the steps: `sources` picks one of the `readers`, which gives raw records; `splitting`
deals them to clients and holds some out; `fitting` fits the `encoders` on the training part; and
`prepared` makes the clients that the rest of fedtrain sees.
"""
