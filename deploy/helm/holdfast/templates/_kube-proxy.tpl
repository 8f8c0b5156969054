{{/* kube-proxy's DaemonSet. The defaults are written out, as for CoreDNS. */}}
{{- define "holdfast.kubeProxy.daemonSet" -}}
{{- $values := .Values.kubeProxy | default dict -}}
{{- $version := regexFind "v[0-9]+[.][0-9]+[.][0-9]+" .Capabilities.KubeVersion.Version -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-kube-proxy
  namespace: kube-system
  labels: {app.kubernetes.io/name: holdfast-kube-proxy}
  annotations: {holdfast.io/rollout: paced}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: holdfast-kube-proxy}
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: holdfast-kube-proxy}
    spec:
      serviceAccountName: holdfast-kube-proxy
      priorityClassName: system-node-critical
      nodeSelector: {holdfast.io/edge: "true"}
      tolerations: [{operator: Exists}]
      {{- with $values.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      enableServiceLinks: false
      hostNetwork: true
      dnsPolicy: Default
      volumes:
        - {name: config, configMap: {name: holdfast-kube-proxy, defaultMode: 420}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: modules, hostPath: {path: /lib/modules, type: DirectoryOrCreate}}
      containers:
        - name: kube-proxy
          image: {{ $values.image | default (print "registry.k8s.io/kube-proxy:" $version) | quote }}
          imagePullPolicy: IfNotPresent
          # Without a kubeconfig it goes where any pod goes, which is the edge.
          command: [/usr/local/bin/kube-proxy, --config=/etc/kube-proxy/config.json, --hostname-override=$(NODE_NAME)]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
          volumeMounts:
            - {name: config, mountPath: /etc/kube-proxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
          resources:
            requests: {cpu: 20m, memory: 32Mi}
          securityContext: {privileged: true}
          terminationMessagePath: /dev/termination-log
          terminationMessagePolicy: File
      restartPolicy: Always
      schedulerName: default-scheduler
      securityContext: {}
      serviceAccount: holdfast-kube-proxy
      terminationGracePeriodSeconds: 30
{{- end }}
