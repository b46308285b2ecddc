# Gets and builds the applications, all under target/applications/. scripts/applications.sh calls this.
#
#   make -C tests/applications [streams] [connect] [mirror] [flink]

out := $(abspath ../../target/applications)
javac := $(if $(JAVA_HOME),$(JAVA_HOME)/bin/)javac
# Some of Flink's jars name annotations and other jars that they do not bring.
compile = $(javac) --release 17 -proc:none -Xlint:all,-classfile,-path -Werror -cp '$(@D)/jars/*' -d $(@D) $<

# Two runs of Maven must not fill one repository at once.
.NOTPARALLEL:
.PHONY: all streams connect mirror flink
all: streams connect mirror flink
streams: $(out)/streams/WordCount.class
connect: $(out)/connect/installed
mirror: $(out)/mirror/installed
flink: $(out)/flink/CopyJob.class

$(out)/%/installed: java/pom.xml
	rm -rf $(@D)
	mvn --batch-mode --quiet --file $< --activate-profiles $* \
		dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory=$(@D)/jars
	touch $@

$(out)/streams/WordCount.class: java/WordCount.java $(out)/streams/installed
	$(compile)

$(out)/flink/CopyJob.class: java/CopyJob.java $(out)/flink/installed
	$(compile)
