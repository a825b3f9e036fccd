# make install, make uninstall   under PREFIX (/usr/local), and that under DESTDIR. Both reach the script as variables.

.PHONY: install uninstall
install: train
	@scripts/install

uninstall:
	@scripts/install --uninstall
