# The native module under AddressSanitizer and UndefinedBehaviorSanitizer. For longer: ARGS='--seed 7 --rounds 500000'.
SANITIZED := build/sanitized

.PHONY: fuzz
fuzz: dev
	cmake -S indexer/native -B $(SANITIZED) -DWARMPOD_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug \
		-DCMAKE_CXX_COMPILER=g++ -DPython_EXECUTABLE=$(abspath $(BIN))/python --log-level=WARNING
	cmake --build $(SANITIZED) --parallel 2
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(BIN)/python -m tests.indexer.index.fuzz $(SANITIZED)/_native*.so $(ARGS)
