"""Ascend NPUs, through torch-npu, vLLM-Ascend and MindSpeed. Importing this package imports none of them."""
