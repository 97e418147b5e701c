"""A regression under Keras on torch, with its CSV logger and its progress bar."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy

keras.utils.set_random_seed(0)
x = numpy.random.rand(128, 4).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
model.fit(x, x.sum(1), epochs=4, validation_split=0.25, callbacks=[keras.callbacks.CSVLogger("training.log")])
