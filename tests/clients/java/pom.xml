<!-- Only names the jars to get. The Makefile compiles the source files. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>spool</groupId>
  <artifactId>client-matrix</artifactId>
  <version>1</version>

  <profiles>
    <profile>
      <id>current</id>
      <properties><kafka.version>4.4.0</kafka.version></properties>
    </profile>
    <profile>
      <id>previous</id>
      <properties><kafka.version>3.9.1</kafka.version></properties>
    </profile>
  </profiles>

  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-clients</artifactId>
      <version>${kafka.version}</version>
    </dependency>
    <!-- The client reads OAUTHBEARER's tokens with these two. -->
    <dependency>
      <groupId>com.fasterxml.jackson.core</groupId>
      <artifactId>jackson-databind</artifactId>
      <version>2.21.7</version>
    </dependency>
    <dependency>
      <groupId>org.bitbucket.b_c</groupId>
      <artifactId>jose4j</artifactId>
      <version>0.9.6</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
