"""A GAN with two accumulating optimizers. The generator learns to centre its noise on 3."""

import keras
import numpy as np
import tensorflow as tf

import tfga


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.shift = self.add_weight(shape=[1], initializer="zeros")  # The generator.
        self.critic = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        self.seed_generator = keras.random.SeedGenerator(0)
        self.generator_optimizer = tfga.AccumulationOptimizer(keras.optimizers.SGD(0.1), 4)
        self.critic_optimizer = tfga.AccumulationOptimizer(keras.optimizers.SGD(0.3), 4)

    def call(self, reference):
        return self.shift + keras.random.normal(tf.shape(reference), seed=self.seed_generator)

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            real_logits, fake_logits = self.critic(real), self.critic(self(real))
            losses = tf.nn.softplus(-real_logits) + tf.nn.softplus(fake_logits)
            critic_loss = tf.nn.compute_average_loss(losses)
            generator_loss = tf.nn.compute_average_loss(tf.nn.softplus(-fake_logits))
        for optimizer, loss, variables in [
            (self.critic_optimizer, critic_loss, self.critic.trainable_variables),
            (self.generator_optimizer, generator_loss, [self.shift]),
        ]:
            optimizer.apply(tape.gradient(loss, variables), variables)
        return {"critic_loss": critic_loss}


keras.utils.set_random_seed(0)
gan = GAN()
gan.compile(optimizer=None)
data = np.random.default_rng(0).normal(3, 1, size=(4000, 1)).astype("float32")
tfga.prepare(gan).fit(data, batch_size=16, epochs=6, verbose=0)

print(f"loss {(gan.shift.numpy().item() - 3) ** 2:.4f}")
