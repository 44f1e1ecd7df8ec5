"""Transports move tensors between ranks. Every collective is built on one primitive, `Transport.exchange`.

Joining a world and comparing plans need no tensors, so torch is imported only where one is made. A rank whose graphs
run natively from end to end then starts without it.
"""
