# The fields of the Gateway API's HTTPRoute that our overlays use, with the types and bounds of its reference.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: httproutes.gateway.networking.k8s.io
  annotations: {api-approved.kubernetes.io: "unapproved, for tests"}
spec:
  group: gateway.networking.k8s.io
  scope: Namespaced
  names: {kind: HTTPRoute, plural: httproutes}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                parentRefs:
                  type: array
                  items: {type: object, required: [name], properties: {name: &name {type: string, maxLength: 253}}}
                rules:
                  type: array
                  items:
                    type: object
                    properties:
                      backendRefs:
                        type: array
                        items:
                          type: object
                          required: [name]
                          properties:
                            name: *name
                            port: &port {type: integer, minimum: 1, maximum: 65535}
                            weight: {type: integer, minimum: 0, maximum: 1000000}
                      timeouts:
                        type: object
                        properties:
                          request: {type: string, pattern: "^([0-9]{1,5}(h|m|s|ms)){1,4}$"}
                      filters:
                        type: array
                        items:
                          type: object
                          required: [type]
                          properties:
                            type: {type: string, enum: [RequestMirror]}
                            requestMirror:
                              type: object
                              required: [backendRef]
                              properties:
                                backendRef: {type: object, required: [name], properties: {name: *name, port: *port}}
                                percent: {type: integer, minimum: 0, maximum: 100}
