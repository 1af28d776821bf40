from eadnet_kernels.generate import main

main()
