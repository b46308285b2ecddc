# Gets and builds the client programs, all under target/clients/. scripts/client-matrix.sh calls this.
#
#   make -C tests/clients [python] [java] [go] [node] [openid]
#   make -C tests/clients lint    the linters of Java, Go and JavaScript

out := $(abspath ../../target/clients)
javac := $(if $(JAVA_HOME),$(JAVA_HOME)/bin/)javac

export GOMODCACHE := $(out)/go/modules
export GOCACHE := $(out)/go/cache
export CGO_ENABLED := 0
# Without optimization the libraries compile in much less time. A writable cache lets cargo clean remove it.
export GOFLAGS := -modcacherw -buildvcs=false '-gcflags=all=-N -l -dwarf=false'

.PHONY: all python java go node openid lint
all: go java python node openid
python: $(out)/python/installed
java: $(out)/java/classes/JavaClient.class $(out)/java/classes/SecureClient.class $(out)/java/previous/installed
go: $(out)/go/client
node: $(out)/node/installed
openid: $(out)/openid/server.js

# javac has linted its files by the time that they are built.
lint: all
	cd go && go vet ./... && gofmt -d . && test -z "$$(gofmt -l .)"
	node --check node/client.js
	node --check openid/server.js

$(out)/python/installed: python/requirements.txt
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-cache-dir --requirement $<
	touch $@

$(out)/java/current/installed $(out)/java/previous/installed: $(out)/java/%/installed: java/pom.xml
	rm -rf $(@D)
	mvn --batch-mode --quiet --file $< --activate-profiles $* -Dmaven.repo.local=$(out)/java/repository \
		dependency:copy-dependencies -DoutputDirectory=$(@D)
	touch $@

# Two runs of Maven must not fill one repository at once.
$(out)/java/previous/installed: | $(out)/java/current/installed

$(out)/java/classes/%.class: java/%.java $(out)/java/current/installed
	$(javac) --release 17 -Xlint -Werror -cp '$(out)/java/current/*' -d $(@D) $<

$(out)/go/client: $(wildcard go/*)
	cd go && go build -o $@ .
	touch $@

# It imports a module, which Node looks for only beside the program.
$(out)/openid/server.js: openid/server.js $(out)/openid/installed
	cp $< $@

$(out)/node/installed $(out)/openid/installed: $(out)/%/installed: %/package.json %/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	cd $(@D) && npm ci --silent --ignore-scripts --no-audit --no-fund --no-update-notifier --cache cache
	touch $@
