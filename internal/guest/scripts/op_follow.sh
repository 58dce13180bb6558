attach
