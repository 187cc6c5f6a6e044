from shardsim.torch.server import serve

serve()
