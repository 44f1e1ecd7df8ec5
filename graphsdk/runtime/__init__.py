"""Running graphs: in this process or in one process for each rank. Only the engines and transports import torch."""
