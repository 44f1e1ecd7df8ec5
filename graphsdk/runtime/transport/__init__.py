"""Transports move tensors between ranks. Every collective is built on one primitive, `Transport.exchange`."""
