CFLAGS ?= -O2

example: example.c weights.c eadnet.h libeadnet.a
	$(CC) $(CFLAGS) example.c weights.c libeadnet.a -pthread $(LDFLAGS) -o $@

.PHONY: clean
clean:
	rm -f example
